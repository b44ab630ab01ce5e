"""NATTEN's modules, with its parameters' names, so that its checkpoints load."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..api import checks
from ..api.checks import Ints
from ..api.function import FUNCTIONS


class _NeighborhoodAttention(nn.Module):
    """NATTEN's versions differ in the order of the arguments after `kernel_size`, so those go by name. The first was
    `dim` up to 0.17."""

    rank: int

    def __init__(
        self,
        embed_dim: int | None = None,
        num_heads: int | None = None,
        kernel_size: Ints | None = None,
        *,
        stride: Ints = 1,
        dilation: Ints = 1,
        is_causal: bool | Sequence[bool] = False,
        rel_pos_bias: bool = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        dim: int | None = None,
    ) -> None:
        super().__init__()
        if (embed_dim is None) == (dim is None):
            raise TypeError("give embed_dim, or dim, which is another name for it")
        self.embed_dim = checks.integer("embed_dim", dim if embed_dim is None else embed_dim)
        self.num_heads = checks.integer("num_heads", num_heads)
        if self.embed_dim % self.num_heads:
            raise ValueError(f"num_heads must divide embed_dim, got {num_heads} and {self.embed_dim}")
        self.head_dim = self.embed_dim // self.num_heads
        self.scale = qk_scale or self.head_dim**-0.5
        self.kernel_size = tuple(checks.integers("kernel_size", kernel_size, self.rank))
        self.stride = tuple(checks.integers("stride", stride, self.rank))
        self.dilation = tuple(checks.integers("dilation", dilation, self.rank))
        self.is_causal = tuple(checks.per_axis("is_causal", is_causal, self.rank))
        if attn_drop and (any(self.is_causal) or max(self.stride) > 1):
            raise ValueError("attn_drop needs the weights to be stored, and those have no stride and no causal axes")

        self.qkv = nn.Linear(self.embed_dim, 3 * self.embed_dim, bias=qkv_bias)
        self.rpb = None
        if rel_pos_bias:
            self.rpb = nn.Parameter(torch.empty(self.num_heads, *(2 * taps - 1 for taps in self.kernel_size)))
            nn.init.trunc_normal_(self.rpb, std=0.02)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(self.embed_dim, self.embed_dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(self, x: Tensor) -> Tensor:
        """From `(N, *size, embed_dim)` to the same shape."""
        if x.ndim != self.rank + 2:
            raise ValueError(f"x must be (N, *size, embed_dim) with {self.rank} spatial axes, got {tuple(x.shape)}")
        query, key, value = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim)).unbind(-3)
        if self.training and self.attn_drop.p:
            mixed = self._with_dropout(query, key, value)
        else:
            window = self.kernel_size, self.stride, self.dilation, self.is_causal
            mixed = self._function("")(query, key, value, *window, self.scale, rpb=self.rpb)
        return self.proj_drop(self.proj(mixed.flatten(-2)))

    def _with_dropout(self, *arrays: Tensor) -> Tensor:
        query, key, value = (x.movedim(-2, 1) for x in arrays)
        window = self.kernel_size, self.dilation
        weights = self._function("_qk")(query * self.scale, key, *window, rpb=self.rpb).softmax(-1)
        return self._function("_av")(self.attn_drop(weights), value, *window).movedim(1, -2)

    def _function(self, step: str) -> Any:
        return FUNCTIONS[f"na{self.rank}d{step}"]

    def extra_repr(self) -> str:
        shown = "head_dim", "num_heads", "kernel_size", "stride", "dilation", "is_causal"
        return ", ".join([*(f"{name}={getattr(self, name)}" for name in shown), f"rel_pos_bias={self.rpb is not None}"])


class NeighborhoodAttention1D(_NeighborhoodAttention):
    """NATTEN's module, on `(N, L, embed_dim)`."""

    rank = 1


class NeighborhoodAttention2D(_NeighborhoodAttention):
    """NATTEN's module, on `(N, H, W, embed_dim)`."""

    rank = 2


class NeighborhoodAttention3D(_NeighborhoodAttention):
    """NATTEN's module, on `(N, T, H, W, embed_dim)`."""

    rank = 3
