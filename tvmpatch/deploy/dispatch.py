"""The C that joins a bundle's interface to its kernels: shapes, and the choice of an instruction set."""

import json
from collections.abc import Iterable, Sequence

from ..backends.cpu.processors import ARM_FEATURES
from ..core.dtypes import DTYPES
from ..core.geometry import Dim
from ..core.targets import Target
from .interface import Function, identifier

TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat16": 4, "complex": 5, "bool": 6}  # DLPack's.
DLPACK_CPU = 1

COMMON = """\
#include <sys/auxv.h>

#include "bundle.h"
#pragma GCC visibility push(default)
#include "{prefix}.h"
#pragma GCC visibility pop

const char* {prefix}_last_error(void) {{ return tvmpatch_error(); }}
int {prefix}_set_threads(int threads) {{ return bundle_set_threads(threads); }}

/* The first target that this processor can run, or -1. */
static int level(void) {{
{levels}
  return -1;
}}
"""

KERNEL = """
static Shapes describe{i}(const int64_t* sizes) {{
  {sizes}
{refusals}
  return (Shapes){{{shapes}, NULL}};
}}
{declarations}
static int run{i}(void* const* arrays, const int64_t* sizes, int64_t context) {{
  {sizes}
  switch (level()) {{
{cases}
  }}
  return tvmpatch_fail(WRONG_PROCESSOR, "this bundle needs a processor with the features {features}");
}}
HIDDEN const Kernel bundle_kernel{i} = {{
  "{name}", {device_type}, {has_streams}, {array_count}, {inputs}, {size_count}, {arrays}, {where}, describe{i}, run{i}
}};
{call} {{ return bundle_call(&bundle_kernel{i}, (void* const[]){pointers}, {free}, {stream}); }}
{shape} {{ return bundle_shape(&bundle_kernel{i}, {inputs}, {free}, shape); }}
{input_shape} {{ return bundle_shape(&bundle_kernel{i}, input < {inputs} ? input : -1, {free}, shape); }}
"""
RESULT_SHAPE = """{result_shape} {{
  return bundle_shape(&bundle_kernel{i}, result < 0 || result > MOST_ARRAYS ? -1 : {inputs} + result, {free}, shape);
}}
"""

PACKED = """
extern HIDDEN const Kernel bundle_kernel{i};
EXPORTED int __tvm_ffi_{name}(void* self, const void* arguments, int32_t count, void* result) {{
  return bundle_call_packed(&bundle_kernel{i}, arguments, count, result);
}}
"""


def kernel_symbol(index: int, level: int) -> str:
    return f"kernel{index}_level{level}"


def source(prefix: str, functions: Sequence[Function], targets: Sequence[Target]) -> str:
    levels = [f"  if ({_supports(target)}) return {level};" for level, target in enumerate(targets)]
    kernels = [_kernel(i, function, targets) for i, function in enumerate(functions)]
    return COMMON.format(prefix=prefix, levels="\n".join(levels)) + "".join(kernels)


def packed_source(functions: Sequence[Function]) -> str:
    entries = (PACKED.format(i=i, name=identifier(function.entry.name)) for i, function in enumerate(functions))
    return '#include "bundle.h"\n' + "".join(entries)


def _supports(target: Target) -> str:
    if target.machine == "aarch64":
        tests = [f"getauxval(AT_HWCAP) >> {ARM_FEATURES[feature]} & 1" for feature in target.features]
    else:
        tests = [f'__builtin_cpu_supports("{feature}")' for feature in target.features]
    return " && ".join(tests) or "1"


def _braced(items: Iterable[Dim]) -> str:
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def _kernel(i: int, function: Function, targets: Sequence[Target]) -> str:
    """The C functions of a bundle's kernel number `i`. Each of the `targets` has a build of it."""
    entry, arrays = function.entry, function.arrays
    names = list(arrays)
    shapes = list(function.shapes().values())
    op = entry.op
    pointers = [f"arrays[{names.index(name)}]" for name in (*entry.plan.operands, *function.results)]
    backend = function.backend
    last = backend.last_arguments(number=-1, scratch=0)  # The driver tells the device, and provides scratch memory.
    sizes = [*map(str, op.scalars(entry.kernel)), "context", *map(str, last)]
    parameters = ", ".join(["void*"] * len(pointers) + ["int64_t"] * len(sizes))
    symbols = [kernel_symbol(i, level) for level in range(len(targets))]

    def describe(name: str) -> str:
        dtype, info = arrays[name].dtype, DTYPES[arrays[name].dtype]
        code = TYPE_CODES.get(dtype, TYPE_CODES[info.kind])
        return _braced([f'"{name}"', len(arrays[name].shape), code, 8 * info.size, info.size // info.parts])

    call, shape, input_shape, *result_shape = function.prototypes.values()
    template = KERNEL + RESULT_SHAPE if result_shape else KERNEL
    return template.format(
        result_shape="".join(result_shape),
        i=i,
        name=identifier(entry.name),
        sizes=" ".join(f"int64_t {name} = sizes[{j}];" for j, name in enumerate(entry.free)),
        shapes=_braced(_braced(spec.shape) for spec in arrays.values()),
        refusals="\n".join(
            f"  if ({condition}) return (Shapes){{.refusal = {json.dumps(message)}}};"
            for condition, message in entry.refusals.items()
        ),
        declarations="\n".join(f"int {symbol}({parameters});" for symbol in symbols),
        cases="\n".join(
            f"    case {j}: return {symbol}({', '.join(pointers + sizes)});" for j, symbol in enumerate(symbols)
        ),
        features=", ".join(targets[-1].features),
        device_type=next(iter(backend.dlpack_devices), DLPACK_CPU),
        has_streams=int(backend.has_streams),
        array_count=len(arrays),
        size_count=len(entry.free),
        arrays=_braced(map(describe, names)),
        where=_braced(
            next(_braced([j, each.index(name)]) for j, each in enumerate(shapes) if name in each) for name in entry.free
        ),
        call=call,
        shape=shape,
        input_shape=input_shape,
        pointers=_braced(f"(void*){name}" for name in names),
        free=f"(int64_t[]){_braced(entry.free)}",
        stream="stream" if backend.has_streams else "NULL",
        inputs=len(entry.inputs),
    )
