"""The operators whose windows are placed by each query: `lookup`, `sample` and `attention`."""

from .attention import Attention
from .attention_gradients import AttentionGradients
from .lookup import Lookup
from .sample import Sample

__all__ = ["Attention", "AttentionGradients", "Lookup", "Sample"]
