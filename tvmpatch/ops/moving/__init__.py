"""The operators whose windows are placed by each query: `lookup`, `sample` and `attention`."""

from .attention import Attention
from .lookup import Lookup
from .sample import Sample

__all__ = ["Attention", "Lookup", "Sample"]
