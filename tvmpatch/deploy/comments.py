"""The comment above each kernel in a bundle's header: what it computes, and what each axis of its arrays means."""

import inspect
import textwrap
from typing import Any

from ..core.geometry import kind_of
from ..core.op import Buffer
from ..core.plan import PLANNERS
from ..workloads import arguments, entries
from ..workloads.entries import Entry

KINDS = {"n": "batch", "c": "channel", "g": "group", "q": "query", "r": "row"}
KINDS |= {"x": "", "o": "window", "k": "tap", "s": "shift", "t": "tap"}
PARTS = {
    "queries": "It prepares fmap1 for the block's costs. Call it once for each pair of images.",
    "pyramid": "It pools and scales fmap2 for the block's costs. Call it once for each pair of images.",
    "costs": "It looks up all the levels around coords, which are in pixels. Call it once for each iteration.",
}


def summary(entry: Entry) -> list[str]:
    """The function's name, and the lines of its description."""
    function = entry.fields["op"]
    title = entry.op.name if function == entries.KERNEL else function
    if "grad" in entry.fields:
        title += f", the gradient for input {int(entry.fields['grad'])}"
    if function == entries.KERNEL:
        return [title]
    if function in entries.BLOCKS:
        text = PARTS[entry.fields["part"]]
    else:
        text = inspect.getdoc(PLANNERS[arguments.planner_of(function)].function) or ""
    return [title, *textwrap.wrap(" ".join(text.replace("`", "").split()), 112)]


def axes(op: Any, buffer: Buffer) -> str:
    """A buffer's axes in memory's order, each with its extent if that is fixed. Those of one element are left out."""
    described = []
    for name, extent in buffer.axes.items():
        if name == "n" or extent != 1:
            described.append(_meaning(op, name) + (f" {extent}" if type(extent) is int else ""))
    return "".join(f"[{each}]" for each in described)


def _meaning(op: Any, name: str) -> str:
    if name in op.meanings:
        return op.meanings[name]
    rank = len(getattr(op, "axes", None) or getattr(op, "size", ()))
    directions = "zyx"[-rank:]
    if name == "i":
        order = sorted(range(rank), key=op.component)
        return f"coordinate ({', '.join(directions[i] for i in order)})"
    word = KINDS.get(kind_of(name), name)
    return f"{word} {directions[int(name[1:])]}".strip() if name[1:].isdigit() else word
