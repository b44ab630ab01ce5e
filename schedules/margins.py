"""How far past their own extents the tiled schedules define each stage.

A tile may then overshoot a ragged or free edge with no test in its inner loop. Only one tile of a stage is ever stored.
"""

from tvmpatch.ops.parts.windowed import Windowed

Margins = dict[str, dict[str, tuple[int, int]]]

SLACK = 1024  # more than any tile
MEAN = "overlap0", "overlap1", "overlap2", "scale", "raw"


def _after(*axes: str) -> dict[str, tuple[int, int]]:
    return dict.fromkeys(axes, (0, SLACK))


def none(w: object) -> Margins:
    return {}


def of_extract(w: Windowed) -> Margins:
    """Only a free size needs slack to give its tiles a fixed size."""
    free = [axis.windows is None for axis in w.axes]
    padded = {f"x{i}": (0, SLACK * axis.stride * free[i]) for i, axis in enumerate(w.axes)}
    sums = {name: (0, after + SLACK) for name, (_, after) in padded.items()}
    return {"padded": padded} | dict.fromkeys(MEAN, sums)


def of_combine(w: Windowed) -> Margins:
    return dict.fromkeys(("sums", "high", *MEAN), _after(*w.along("x")))


def of_cost_volume(w: Windowed) -> Margins:
    first = {f"x{i}": (0, SLACK * axis.stride) for i, axis in enumerate(w.axes)}
    second = {f"x{i}": (SLACK * max(-a.step, 0), SLACK * (a.stride + max(a.step, 0))) for i, a in enumerate(w.axes)}
    return {"first": first, "second": second, "sums": _after(*w.layout("so"))}


def of_chunks(w: Windowed) -> Margins:
    """For a cost volume whose channels come a few at a time."""
    margins = of_cost_volume(w)
    return margins | {name: margins[name] | _after("c") for name in ("first", "second")}


def _of_boxes(w: Windowed, *others: str) -> Margins:
    slack = {f"x{i}": (0, SLACK * axis.stride) for i, axis in enumerate(w.axes)} | _after(*w.along("s"))
    names = (f"{name}{i}{sums}" for name in ("blocks", "box") for i in range(3) for sums in ("", "_sums"))
    return dict.fromkeys([*others, *names], slack)


def of_separable(w: Windowed) -> Margins:
    return of_cost_volume(w) | _of_boxes(w, "sums", "compared")


def of_spreading(w: Windowed) -> Margins:
    """For an aggregate whose shifts come a few at a time. Past the last there are no weights to read."""
    return {stage: {name: each[name] for name in each if name[0] != "s"} for stage, each in of_aggregate(w).items()}


def of_aggregate(w: Windowed) -> Margins:
    return (
        _of_boxes(w, "placed")
        | {"spread": _after(*w.along("x"))}
        | dict.fromkeys(("first", "second", "sums"), _after(*w.layout("cx")))
    )
