"""The C signature that every kernel has, on every target:

    int symbol(void* inputs..., void* results..., int64_t dynamic sizes..., int64_t constants..., int64_t context)

`context` is the thread count on a CPU, or 0 for OpenMP's. On a GPU it is the stream, and `Backend.last_arguments`
follow:

- `device` is the number of the GPU that holds the arrays, or -1 if the caller does not know.
- `scratch` is the address of the kernel's scratch memory, or 0 to have the driver provide it. A kernel that needs any
  also has `int symbol_scratch(dynamic sizes..., constants..., int64_t* bytes)`.
"""

from typing import NamedTuple

from ..core.formula import Formula
from ..core.op import Op


class Signature(NamedTuple):
    pointers: list[str]
    scalars: list[str]
    op: Op  # Its dynamic sizes are formulas.

    @classmethod
    def of(cls, kernel: Op) -> "Signature":
        op = kernel.with_dims(Formula(f"size{i}") if dim is None else dim for i, dim in enumerate(kernel.dims))
        pointers = [buffer.name for buffer in (*kernel.inputs, *kernel.results)]
        constants = [f"constant{i}" for i in range(len(kernel.words))]
        return cls(pointers, [*map(str, op.dynamic_sizes(kernel)), *constants], op)

    @property
    def arguments(self) -> str:
        return ", ".join(self.pointers + self.scalars)

    def declare(self, symbol: str, *extra: str) -> str:
        parameters = [*(f"void* {p}" for p in self.pointers), *(f"int64_t {s}" for s in self.scalars), *extra]
        return f"int {symbol}({', '.join(parameters)})"

    def entry(self, symbol: str, *extra: str) -> str:
        return self.declare(symbol, "int64_t context", *extra)
