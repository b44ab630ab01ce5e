"""Workload files: JSON lists of calls."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..api import blocks, checks
from ..core.dtypes import DTYPES
from ..core.formula import Formula, refusals
from ..core.op import Op
from ..core.plan import PLANNERS, Plan, Spec, unobserved_plan
from . import arguments

KERNEL = "kernel"  # An entry with this op gives an operator's own fields, for a call that no function describes.
BLOCKS = {"CorrBlock": 2, "CorrBlock1D": 1}  # Each pools so many axes. An entry stands for all of a block's kernels.
NOT_CHANNELS = "shape may leave only a batch or a spatial axis free, not the channels"


class Entry(NamedTuple):
    """One call of a workload file, checked and planned."""

    name: str
    fields: dict[str, Any]  # These are as in the file.
    inputs: dict[str, Spec]
    options: dict[str, Any]  # These are the function's other arguments.
    plan: Plan
    free: list[str]  # These name its dynamic sizes.
    refusals: dict[str, str]  # These are conditions on those sizes, in C, with their messages.

    @property
    def op(self) -> Op:
        return self.plan.op

    @property
    def kernel(self) -> Op:
        """The kernel to compile. Its batch is always dynamic."""
        return self.op.with_dims(dim if isinstance(dim, int) else None for dim in self.op.dims).exact

    @property
    def is_a_call(self) -> bool:
        """Whether a public function gives its kernel from its `inputs` and `options`."""
        return self.fields["op"] not in (KERNEL, *BLOCKS) and not {"grad", "layout"} & set(self.fields)

    @property
    def summary(self) -> str:
        """Its function and shape, for a table."""
        shape = self.fields.get("shape") or self.op.output.shape
        return f"{self.op.name if self.fields['op'] == KERNEL else self.fields['op']} {'x'.join(map(str, shape))}"


def read(path: str | os.PathLike[str]) -> list[Entry]:
    try:
        listed = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or f'not valid JSON: {error}'}") from None
    if not isinstance(listed, list):
        raise ValueError(f"{path}: a workload file holds a JSON list, got a {type(listed).__name__}")
    return parse_all(listed, str(path))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    repeated = [key for key in keys if keys.count(key) > 1]
    if repeated:
        raise ValueError(f"the key {repeated[0]!r} is given twice in the entry {dict(pairs).get('name')!r}")
    return dict(pairs)


def parse_all(listed: Iterable[Any], source: str) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for number, fields in enumerate(listed, 1):
        try:
            if not isinstance(fields, Mapping):
                raise TypeError(f"an entry is a JSON object, got {fields!r}")
            for entry in map(parse, _kernels_of(dict(fields))):
                if entry.name in entries:
                    raise ValueError("duplicate name: an earlier entry has it")
                entries[entry.name] = entry
        except (TypeError, ValueError) as error:
            name = f" ({fields['name']!r})" if isinstance(fields, Mapping) and "name" in fields else ""
            raise ValueError(f"{source}: entry {number}{name}: {error}") from None
    return list(entries.values())


def _kernels_of(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Most entries are one kernel. A block, or both gradients of a correlation, are several."""
    if fields.get("op") in list(BLOCKS):
        return _kernels_of_block(fields)
    if fields.get("op") != "correlation_grad":
        return [fields]
    if "grad" in fields:
        return [fields | {"op": "correlation"}]
    return [fields | {"op": "correlation", "grad": i, "name": f"{fields.get('name')}_{i}"} for i in (0, 1)]


def _kernels_of_block(fields: dict[str, Any]) -> list[dict[str, Any]]:
    if "part" in fields:
        return [fields]
    _check_keys(fields)
    # The entry counts the lookups, and its seconds must add to the program's only once.
    preparing = {key: value for key, value in fields.items() if key != "program_seconds"}
    if "calls" in fields:
        preparing["calls"] = -(-fields["calls"] // blocks.LOOKUPS)
    return [
        (fields if part == "costs" else preparing) | {"name": f"{fields['name']}_{part}", "part": part}
        for part in _parts(fields, [])
    ]


def _check_keys(fields: dict[str, Any]) -> None:
    """Check the keys that every entry has."""
    needed = "name", "op", KERNEL if fields.get("op") == KERNEL else "shape"
    missing = [key for key in needed if key not in fields]
    if missing:
        raise ValueError(f"the key {missing[0]!r} is missing; the entry has {', '.join(map(repr, fields))}")
    if not isinstance(fields["name"], str) or not fields["name"]:
        raise TypeError(f"name must be text, got {fields['name']!r}")
    checks.sizes("calls", fields.get("calls", 1), 1)
    seconds = fields.get("program_seconds", 0)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"program_seconds must be a number, got {seconds!r}")


def parse(fields: dict[str, Any]) -> Entry:
    _check_keys(fields)
    if fields["op"] in list(BLOCKS):
        return _part_of_block(fields)
    entry = _kernel(fields) if fields["op"] == KERNEL else _call(fields)
    if "grad" in fields:
        entry = _gradient(entry, checks.integer("grad", fields["grad"], 0))
    # Only export takes dynamic sizes, and it leaves the layout out.
    return _in_layout(entry, fields["layout"]) if "layout" in fields and not entry.free else entry


def _kernel(fields: dict[str, Any]) -> Entry:
    """An entry that gives an operator's own fields."""
    try:
        op = Op.from_json(fields[KERNEL])
        op.check_fields()
        return _of_operator(fields, op)
    except (LookupError, AttributeError) as error:
        raise ValueError(f"{KERNEL} does not hold an operator's fields: {error!r}") from None


def _of_operator(fields: dict[str, Any], op: Op) -> Entry:
    inputs = {buffer.name: Spec(checks.shape(buffer.name, buffer.shape), buffer.dtype) for buffer in op.inputs}
    return Entry(fields["name"], fields, inputs, {}, Plan.of(op, tuple(inputs)), [], {})


def _in_layout(entry: Entry, layout: Any) -> Entry:
    """The same call on permuted views, which its kernel reads where they lie."""
    for op in entry.op.layouts:
        if changed_fields(entry.op, op) == layout:
            return _of_operator(entry.fields, op)
    raise ValueError(f"this call has no layout {layout!r}")


def changed_fields(op: Op, other: Op) -> dict[str, Any]:
    return {name: value for name, value in vars(other).items() if value != getattr(op, name)}


def _part_of_block(fields: dict[str, Any]) -> Entry:
    free: list[str] = []
    with refusals() as refused:
        parts = _parts(fields, free)
    inputs, planned = parts[checks.word("part", fields.get("part"), list(parts))]
    return Entry(fields["name"], fields, inputs, {}, planned, free, refused)


def _parts(fields: dict[str, Any], free: list[str]) -> dict[str, tuple[dict[str, Spec], Plan]]:
    defaults: dict[str, Any] = {"num_levels": 4, "radius": 4, "stored": False}
    known = "name", "op", "shape", "dtype", "calls", "program_seconds", *defaults, "part"
    unknown = [key for key in fields if key not in known]
    if unknown:
        raise ValueError(f"unknown key {unknown[0]!r}; {fields['op']} takes {', '.join(known)}")
    levels, radius, stored = (fields.get(key, default) for key, default in defaults.items())
    return blocks.parts(BLOCKS[fields["op"]], _spec(fields, free), levels, radius, checks.flag("stored", stored))


def _spec(described: Mapping[str, Any], free: list[str], prefix: str = "") -> Spec:
    """An array's shape and type. A size that is null is dynamic, and its name is added to `free`."""
    shape = described.get("shape")
    if not checks.is_sequence(shape):
        raise TypeError(f"shape must be a list, got {shape!r}")
    sizes = []
    for i, size in enumerate(described["shape"]):
        if size is None:
            size = f"{prefix}dim{i}"
            free.append(size)
        sizes.append(Formula(size) if size in free else size)
    checks.sizes("shape", sizes, len(sizes))
    return Spec(checks.shape("shape", sizes), checks.word("dtype", described.get("dtype", "float32"), list(DTYPES)))


def _call(fields: dict[str, Any]) -> Entry:
    """An entry that names a public function."""
    planner = arguments.planner_of(fields["op"])
    free: list[str] = []
    image = _spec(fields, free)
    described = fields.get("inputs", {})
    if not isinstance(described, Mapping) or not all(isinstance(each, Mapping) for each in described.values()):
        raise TypeError(f"inputs must hold a shape or a dtype under each name, got {described!r}")
    with refusals() as refused:
        inputs, options = arguments.of(planner, image, fields)
        for key, each in described.items():
            checks.word("an input", key, [*arguments.arrays_of(planner), *PLANNERS[planner].tables])
            if list(each) == ["dtype"] and key in inputs:
                inputs[key] = inputs[key]._replace(dtype=checks.word("dtype", each["dtype"], list(DTYPES)))
            else:
                inputs[key] = _spec(each, free, f"{key}_")
        planned = unobserved_plan(planner, inputs, options)
    fixed = (getattr(planned.op, name) for name in planned.op.fixed)
    if any(isinstance(value, Formula) for value in (*fixed, *vars(planned.op.family).values())):
        raise ValueError(NOT_CHANNELS)
    return Entry(fields["name"], fields, inputs, options, planned, free, refused)


def _gradient(forward: Entry, index: int) -> Entry:
    """The entry for the gradient of input `index`. Its inputs are the results' gradients, and then all the forward
    arrays that any gradient reads."""
    op, planned = forward.op, forward.plan
    possible = [i for i, buffer in enumerate(op.inputs) if buffer.name in op.gradients]
    if index not in possible:
        raise ValueError(f"grad must be {' or '.join(map(str, possible)) or 'left out'}, got {index}")
    if DTYPES[op.inputs[index].dtype].integral:
        raise ValueError(f"grad needs a floating-point dtype, got {op.inputs[index].dtype}")
    results = {buffer.name: spec for buffer, spec in zip(op.results, planned.results)}
    known = {f"d_{name}": spec for name, spec in results.items()} | forward.inputs | results
    plans = {i: planned.gradient(i, forward.inputs[planned.operands[i]].shape) for i in possible}
    read = {name for each in plans.values() for name in each.operands}
    return forward._replace(inputs={name: spec for name, spec in known.items() if name in read}, plan=plans[index])
