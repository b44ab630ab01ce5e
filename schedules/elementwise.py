"""Placing every stage of any operator under one element of its result."""

from .space import Loop, Space

TAPERS = ("taper_k0", "taper_k1", "taper_k2")


def inner_taps(space: Space) -> tuple[str, ...]:
    """The reduction axes of a `combine` that may go innermost. The others follow their copies in the padding."""
    w = space.workload
    taps = tuple(f"j{i}" for i in range(len(w.axes)))
    return taps if w.pad_mode == "zeros" or w.reduce == "mean" else taps[-1:]


def elementwise(space: Space, loop: Loop, unroll: tuple[str, ...] = (), most: int = 1) -> None:
    """Inline the copies, and sum in registers at `loop`, the result's innermost."""
    for stage in space.stages("padded", "first", "second", "scale", *TAPERS):
        space.sch.compute_inline(stage)
    for stage in space.stages("sums", "high", "overlap", "raw"):
        if space.workload.op in ("combine", "blend"):
            space.accumulate(stage, loop, unroll, most)
        else:
            innermost = list(space.place(stage, loop, "local").values())[-1]
    for stage in space.stages("spread"):
        space.place(stage, innermost, "local")
