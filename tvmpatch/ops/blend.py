"""`blend`: add a row of weighted tiles to an image. Each element gathers its own terms, so it has one writer."""

import functools

from tvm import tirx

from ..core.dtypes import real_type
from ..core.workload import Workload
from .numerics import bits_type, widen
from .stages import Array, Expr, Index, placeholder, stage, with_parts, with_slack
from .windows import gathered


def blend(w: Workload) -> list[Array]:
    """Stages: the reduction `sums`, then `out`, the new values of the box that the tiles span. They replace the old
    ones in `canvas`: see `tvmpatch.compiler.in_place`."""
    bits = bits_type(w.dtype) if w.reduce == "pick" else None
    patches, shares = placeholder(w.inputs[0], bits), [placeholder(buffer) for buffer in w.inputs[1:]]
    canvas = placeholder(w.output._replace(name="canvas"), bits)
    box = w._replace(axes=tuple(axis._replace(size=axis.span, before=0) for axis in w.axes))
    axes = with_parts(box.image, w.dtype)

    def term(index: Index) -> Expr:
        share = functools.reduce(tirx.Mul, (table[index] for table in shares))
        if bits:  # one tile at most has a share, and the canvas starts at 0
            return tirx.Select(share > 0, patches[index], tirx.const(0, bits))
        return widen(patches[index], w.dtype, real_type(w.dtype)) * share

    sums = gathered("sums", box, with_slack(axes, "x"), term)

    def add(index: Index) -> Expr:
        return canvas[index | {f"x{i}": index[f"x{i}"] - axis.before for i, axis in enumerate(w.axes)}] + sums[index]

    return [patches, *shares, canvas, stage("out", axes, add)]
