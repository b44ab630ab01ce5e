"""TVM's modules, imported when a definition first uses them. A call on a cached kernel never does."""

import importlib
from typing import Any


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # Some tool is looking through the modules.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


te, tirx = _Module("tvm.te"), _Module("tvm.tirx")
