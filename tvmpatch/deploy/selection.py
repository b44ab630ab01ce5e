"""Which kernels a bundle holds for the entries of a workload file."""

import contextlib
from collections.abc import Sequence
from typing import Any

from ..core.plan import PLANNERS
from ..workloads import arguments, entries
from ..workloads.entries import Entry


def deployable(listed: Sequence[Entry], dynamic: bool) -> list[Entry]:
    """With `dynamic`, each serves any batch and image size, and entries that then are the same become one."""
    whole = {each.name: each for entry in listed for each in _whole(entry)}
    if not dynamic:
        return list(whole.values())
    distinct: dict[tuple[Any, ...], Entry] = {}
    for entry in map(_of_any_size, whole.values()):
        key = entry.fields["op"], entry.fields.get("part"), entry.op, *entry.inputs.values()
        distinct.setdefault(key, entry)
    return list(distinct.values())


def _whole(entry: Entry) -> list[Entry]:
    """A recorded call has two traits that a C program lacks. Its arrays are never permuted views. And it has no matrix
    product to store a block's pairs with, so the block multiplies on demand."""
    fields = {key: value for key, value in entry.fields.items() if key != "layout"}
    if fields["op"] in entries.BLOCKS and fields.pop("stored", False):
        fields["name"] = entry.name.removesuffix(f"_{fields.pop('part')}")
        return entries.parse_all([fields], entry.name)
    return [entries.parse(fields)] if "layout" in entry.fields else [entry]


def _of_any_size(entry: Entry) -> Entry:
    """A planner refuses a dynamic size that is not a batch or a spatial one, so each axis is tried in turn."""
    fields = entry.fields
    if fields["op"] == entries.KERNEL:
        raise ValueError(f"{entry.name} names no function, so its sizes cannot be made dynamic; leave it out")
    if fields["op"] not in entries.BLOCKS:
        fields = PLANNERS[arguments.planner_of(fields["op"])].form.for_any_size(fields)
    entry = entries.parse(fields)
    for axis in range(len(fields["shape"])):
        with contextlib.suppress(ValueError):
            entry = entries.parse(_with_dynamic(entry.fields, axis))
    if None not in entry.fields["shape"][1:]:
        raise ValueError(f"the inputs of {entry.name} fix its image's size; write null for their dynamic sizes")
    return entry


def _with_dynamic(fields: dict[str, Any], axis: int) -> dict[str, Any]:
    shape = list(fields["shape"])
    batch = shape[0]
    shape[axis] = None
    inputs = {}
    for name, each in fields.get("inputs", {}).items():
        has_the_batch = axis == 0 and each.get("shape", [None])[0] == batch
        inputs[name] = {**each, "shape": ["dim0", *each["shape"][1:]]} if has_the_batch and "shape" in each else each
    return fields | {"shape": shape, "inputs": inputs} if inputs else fields | {"shape": shape}
