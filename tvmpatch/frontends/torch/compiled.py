"""PyTorch's front end as `torch.compile` sees it. Marking a function imports Dynamo, which eager calls are spared."""

from typing import Any

import torch

from ..base import Arrays
from . import frontend


@torch.compiler.allow_in_graph
def call(name: str, given: Arrays, options: dict[str, Any], out: Any) -> Any:
    """Dynamo runs this on fake tensors, and does not read the planner with all its checks."""
    return frontend.TORCH.call(name, given, options, out)


class Compiled(frontend.Torch):
    def call(self, name: str, given: Arrays, options: dict[str, Any], out: Any) -> Any:
        return call(name, given, options, out)


TORCH = Compiled()
