"""The C that holds a kernel's machine code, picks a variant, and hands it to cuda_launch.c."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tvm import tirx

from tvmpatch.core.op import Op
from tvmpatch.core.targets import Target
from tvmpatch.lowering.entry import Signature

from .variants import NARROW, Variant, largest_index

SOURCE = """#include "cuda_launch.h"
static const char code[] __attribute__((aligned(16))) = "{code}";
static const char* const names[] = {names};
static void* kernels[{count}];
static char is_allowed[{count}][MOST_DEVICES];
static Image image = {{code, "{architecture}", {version}, {count}, names, kernels, is_allowed}};
EXPORTED {entry} {{
  const int64_t words[] = {words};
  _Static_assert(sizeof words / sizeof *words + {scratch} <= MOST_WORDS, "the kernel has too many arguments");
{choices}
}}
"""
CHOICE = """  if ({conditions})
    return tvmpatch_launch(&image, (Work){{{counts}, (Pass[]){passes}, words, (int64_t[]){scratch}, scratch}},
                           (void*)context, device, {result});"""
SCRATCH = """EXPORTED int {symbol}_scratch({parameters}) {{
  const int64_t totals[] = {totals}; /* the arrays' addresses may decide the variant, so there is room for any */
  *bytes = 0;
  for (unsigned i = 0; i < sizeof totals / sizeof *totals; i++)
    if (totals[i] > *bytes) *bytes = totals[i];
  return OK;
}}
"""
ESCAPES = [f"\\{byte:o}" for byte in range(256)]


class Image(NamedTuple):
    code: bytes
    target: Target
    major: int  # This version of CUDA compiled it.
    minor: int


def source(kernel: Op, variants: Sequence[Variant], image: Image, symbol: str) -> str:
    """The C file of one kernel. Its entry point is named `symbol`."""
    signature = Signature.of(kernel)
    signature = signature._replace(pointers=[f"array{i}" for i in range(len(signature.pointers))])
    names = [launch.name for variant in variants for launch in variant.launches]
    words = [*(f"(int64_t){name}" for name in signature.pointers), *signature.scalars]

    def choice(variant: Variant) -> str:
        passes = (
            _braced([names.index(each.name), each.threads, each.shared_bytes, _in_c(each.blocks)])
            for each in variant.launches
        )
        return CHOICE.format(
            conditions=" && ".join(_conditions(variant, signature)) or 1,
            counts=f"{len(variant.launches)}, {len(words)}, {len(variant.scratch)}",
            passes=_braced(passes),
            scratch=_braced([*_scratch_bytes(variant), 0]),
            result=signature.pointers[-1],
        )

    text = SOURCE.format(
        code="".join(map(ESCAPES.__getitem__, image.code)),
        names=_braced(f'"{name}"' for name in names),
        count=len(names),
        architecture=image.target.tvm["arch"],
        version=1000 * image.major + 10 * image.minor,
        entry=signature.entry(symbol, "int64_t device", "int64_t scratch"),
        words=_braced(words),
        scratch=max(len(variant.scratch) for variant in variants),
        choices="\n".join(map(choice, variants)),
    )
    if not any(variant.scratch for variant in variants):
        return text
    parameters = ", ".join([*(f"int64_t {name}" for name in signature.scalars), "int64_t* bytes"])
    totals = _braced(" + ".join(_scratch_bytes(variant)) or 0 for variant in variants)
    return text + SCRATCH.format(symbol=symbol, parameters=parameters, totals=totals)


def _scratch_bytes(variant: Variant) -> list[str]:
    return [f"padded(times({_in_c(each.ty.shape[0])}, {each.dtype.bits // 8}))" for each in variant.scratch]


def _conditions(variant: Variant, signature: Signature) -> Iterable[str]:
    if variant.narrow:
        yield f"{largest_index(signature.op)} < {NARROW}"
        yield from (f"{_in_c(each.ty.shape[0])} < {NARROW}" for each in variant.scratch)
    if variant.aligned:
        yield f"({' | '.join(f'(uintptr_t){name}' for name in signature.pointers)}) % 16 == 0"
    if variant.spare is not None:
        yield f"{_in_c(variant.spare)} > 0"


def _braced(items: Iterable[Any]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _in_c(node: Any) -> str:
    if isinstance(node, tirx.IntImm | tirx.Var):
        return str(node.value) if isinstance(node, tirx.IntImm) else node.name
    form = {tirx.Add: "({} + {})", tirx.Sub: "({} - {})", tirx.Mul: "times({}, {})", tirx.FloorDiv: "floor_div({}, {})"}
    form[tirx.Min] = "least({}, {})"
    return form[type(node)].format(_in_c(node.a), _in_c(node.b))
