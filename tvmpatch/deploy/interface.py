"""What a bundle shows to C: its names, its header and its CMake package.

Of a workload file's text only identifiers reach these files. The rest is numbers and words that tvmpatch chose.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backends import Backend
from ..core.dtypes import DTYPES
from ..core.formula import Formula
from ..core.plan import Spec
from ..workloads.entries import Entry
from . import comments

HEADER = """\
/* Window operators, exported by tvmpatch.
 *
 * Arrays are dense and row-major, aligned to their element, and a result must not overlap an input. float16 and
 * bfloat16 are passed as their bits, and a complex number as two reals. dimI is the size of the image's axis I.
 *
 * Each array is listed with its shape, and then with its axes as they lie in memory. Pixels, windows and queries that
 * share one axis go row by row.
 *
 * Each function returns 0, or else: 1 bad argument, 2 no memory, 3 unsuitable processor, 4 CUDA error.
 * After 1 or 3, nothing has been written. All may be called from several threads at once.
 *
 * For each kernel, NAME_shape writes the result's NAME_RANK sizes, and NAME_input_shape those of an input.
 * With several results, that is the first, and NAME_result_shape serves them all.
 * {device} */
#pragma once
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* The text of this thread's last error. */
const char* {prefix}_last_error(void);

/* The most CPU threads that a call uses. 0, the default, leaves it to OpenMP. */
int {prefix}_set_threads(int threads);

{kernels}
#ifdef __cplusplus
}}
#endif
"""

CMAKE_TARGET = """\
if(NOT TARGET {target})
  add_library({target} {kind} IMPORTED)
  set_target_properties({target} PROPERTIES
    IMPORTED_LOCATION "${{CMAKE_CURRENT_LIST_DIR}}/lib{prefix}.{suffix}"
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}"
    INTERFACE_LINK_LIBRARIES "{libraries}")
endif()
"""


def identifier(name: str) -> str:
    """Each run of characters other than ASCII letters and digits becomes one underscore, or at either end, none."""
    words = re.findall("[A-Za-z0-9]+", name)
    if not words:
        raise ValueError(f"the name {name!r} needs an ASCII letter or digit to become a C identifier")
    return "_".join(words)


class Function(NamedTuple):
    """One kernel, as C sees it."""

    entry: Entry
    prefix: str
    backend: Backend

    @property
    def symbol(self) -> str:
        return f"{self.prefix}_{identifier(self.entry.name)}"

    @property
    def arrays(self) -> dict[str, Spec]:
        return self.entry.inputs | self.results

    @property
    def results(self) -> dict[str, Spec]:
        results = self.entry.plan.results
        return {f"out{i}" if len(results) > 1 else "out": spec for i, spec in enumerate(results)}

    @property
    def prototypes(self) -> dict[str, str]:
        """The C prototypes by symbol: the kernel's, and those that give its result's and its inputs' shapes."""
        sizes = [f"int64_t {name}" for name in self.entry.free]
        arrays = [
            f"{'' if name in self.results else 'const '}{_c_type(spec.dtype)}* {name}"
            for name, spec in self.arrays.items()
        ]
        stream = ["void* stream"] if self.backend.has_streams else []
        parameters = {
            self.symbol: [*arrays, *sizes, *stream],
            f"{self.symbol}_shape": [*sizes, "int64_t* shape"],
            f"{self.symbol}_input_shape": ["int input", *sizes, "int64_t* shape"],
        }
        if len(self.results) > 1:
            parameters[f"{self.symbol}_result_shape"] = ["int result", *sizes, "int64_t* shape"]
        return {symbol: f"int {symbol}({', '.join(each)})" for symbol, each in parameters.items()}

    def shapes(self) -> dict[str, list[int | str | None]]:
        """Each size as a number, a dynamic size's name, or None if it is computed from those."""

        def described(size: Any) -> Any:
            if not isinstance(size, Formula):
                return size
            return size.text if size.text in self.entry.free else None

        return {name: list(map(described, spec.shape)) for name, spec in self.arrays.items()}


def _c_type(dtype: str) -> str:
    storage = DTYPES[dtype].storage
    return {"float16": "uint16_t", "float32": "float", "float64": "double"}.get(storage, f"{storage}_t")


def symbols(prefix: str, functions: Sequence[Function]) -> list[str]:
    """Everything that the library exports to C. Names that would collide are refused."""
    owners = dict.fromkeys((f"{prefix}_last_error", f"{prefix}_set_threads"), "the bundle itself")
    for function in functions:
        for symbol in (*function.prototypes, f"{function.symbol}_RANK"):
            if symbol in owners:
                raise ValueError(f"{function.entry.name!r} and {owners[symbol]} collide: both need the C name {symbol}")
            owners[symbol] = repr(function.entry.name)
    return [*list(owners)[:2], *(symbol for function in functions for symbol in function.prototypes)]


def header(prefix: str, functions: Sequence[Function]) -> str:
    device = functions[0].backend.bundle_note
    return HEADER.format(prefix=prefix, device=device, kernels="\n".join(map(_declaration, functions)))


def _declaration(function: Function) -> str:
    entry = function.entry
    buffers = dict(zip([*entry.plan.operands, *function.results], [*entry.op.inputs, *entry.op.results]))
    title, *lines = comments.summary(entry)
    for name, shape in function.shapes().items():
        sizes = ", ".join("?" if size is None else str(size) for size in shape)
        axes = f" is {comments.axes(entry.op, buffers[name])}" if name in buffers else ""
        lines.append(f"  {name}: {function.arrays[name].dtype} ({sizes}){axes}")
    rank = f"enum {{ {function.symbol}_RANK = {len(entry.plan.shape)} }};"
    prototypes = [f"{each};" for each in function.prototypes.values()]
    return "\n".join([f"/* {title}", *(f" * {line}" for line in lines), " */", rank, *prototypes, ""])


def cmake(prefix: str, backend: Backend) -> str:
    name = prefix.replace("_", "::", 1)
    libraries = backend.static_link_libraries
    text = CMAKE_TARGET.format(target=name, kind="SHARED", prefix=prefix, suffix="so", libraries="")
    if libraries is not None:
        text += CMAKE_TARGET.format(
            target=f"{name}::static", kind="STATIC", prefix=prefix, suffix="a", libraries=libraries
        )
    return text
