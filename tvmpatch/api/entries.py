"""Workload files: JSON lists of calls, described by their image's shape and their other arguments."""

import inspect
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..core.dtypes import DTYPES, real_type
from ..core.formula import Formula
from ..core.workload import Workload
from . import checks, correlation, keywords, operators, patches, sequence  # noqa: F401  (they fill PLANNERS)
from .plan import PLANNERS, Plan, Spec, plan

# The planner of each public function that is one kernel.
PLANNER_OF = {name: name for name in PLANNERS if not name.startswith(("sequence_", "correlation_"))}
PLANNER_OF |= {"im2sequence": "sequence_rows", "im2sequence_grad": "sequence_rows_grad"}
# An adjoint's input is its forward function's result, and one of its arguments comes from the image's shape.
ADJOINTS = {
    "combine": ("extract", "size"),
    "fold": ("unfold", "output_size"),
    "sliding_window_transpose": ("sliding_window", "output_size"),
    "pack_col2patch": ("unpack_patch2col", "image_shape"),
    "sequence_rows_grad": ("sequence_rows", "input_shape"),
}
ALSO_GIVEN = {"combine": "kernel_size", "aggregate": "groups"}  # what their inputs' shapes would tell
COMMON = ("name", "op", "shape", "dtype", "grad", "calls")
NEEDED = inspect.Parameter.empty


class Entry(NamedTuple):
    name: str
    fields: dict[str, Any]  # as in the file
    inputs: dict[str, Spec]
    options: dict[str, Any]  # the function's other arguments
    plan: Plan

    @property
    def workload(self) -> Workload:
        return self.plan.workload

    @property
    def free(self) -> list[str]:
        """The names of the sizes that `shape` leaves free."""
        return [f"dim{i}" for i, size in enumerate(self.fields["shape"]) if size is None]

    @property
    def kernel(self) -> Workload:
        """The workload to compile. Its batch is always free."""
        return self.workload.with_dims(d if isinstance(d, int) else None for d in self.workload.dims).exact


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
    if repeated := [key for key in keys if keys.count(key) > 1]:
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
    if fields.get("op") != "correlation_grad":
        return [fields]
    if "grad" in fields:
        return [fields | {"op": "correlation"}]
    return [fields | {"op": "correlation", "grad": i, "name": f"{fields.get('name')}_{i}"} for i in (0, 1)]


def parse(fields: dict[str, Any]) -> Entry:
    if missing := [key for key in COMMON[:3] if key not in fields]:
        raise ValueError(f"the key {missing[0]!r} is missing; the entry has {', '.join(map(repr, fields))}")
    if not isinstance(fields["name"], str) or not fields["name"]:
        raise TypeError(f"name must be text, got {fields['name']!r}")
    planner = PLANNER_OF[checks.word("op", fields["op"], [*PLANNER_OF, "correlation_grad"])]
    if not checks.is_sequence(fields["shape"]):
        raise TypeError(f"shape must be a list, got {fields['shape']!r}")
    shape = [Formula(f"dim{i}") if size is None else size for i, size in enumerate(fields["shape"])]
    image = Spec(checks.shape("shape", shape), checks.word("dtype", fields.get("dtype", "float32"), list(DTYPES)))
    checks.sizes("shape", shape, len(shape))
    checks.sizes("calls", fields.get("calls", 1), 1)
    inputs, options = _arguments(planner, image, _options(planner, fields))
    entry = Entry(fields["name"], fields, inputs, options, plan(planner, inputs, options))
    if isinstance(entry.workload.channels, Formula):
        raise ValueError(Formula.NOT_CHANNELS)
    return _gradient(entry, checks.integer("grad", fields["grad"], 0)) if "grad" in fields else entry


def _options(planner: str, fields: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(PLANNERS[planner]).parameters.values()
    known = {
        p.name: p.default for p in parameters if p.annotation is not Spec and p.name not in ADJOINTS.get(planner, ())
    }
    if planner in ALSO_GIVEN:
        known[ALSO_GIVEN[planner]] = NEEDED if planner == "combine" else 1
    options = keywords.translated(fields["op"], {key: value for key, value in fields.items() if key not in COMMON})
    if unknown := [key for key in options if key not in known]:
        raise ValueError(f"unknown key {unknown[0]!r}; {fields['op']} takes {', '.join([*known, *COMMON])}")
    if missing := [key for key, default in known.items() if default is NEEDED and key not in options]:
        raise ValueError(f"the key {missing[0]!r} is missing")
    if "shifts" in options:
        options["shifts"] = _ranges(options["shifts"])
    for key in ("fill", "pad_value"):  # JSON has no infinity, NaN or complex numbers, so they are text
        if isinstance(text := options.get(key), str):
            options[key] = complex(text) if "j" in text else float(text)
    return options


def _ranges(shifts: Any) -> Any:
    """One [start, stop, step] per axis, or one for all."""
    if checks.is_sequence(shifts) and len(shifts) in (2, 3) and all(type(item) is int for item in shifts):
        return range(*shifts)
    return [_ranges(item) for item in shifts] if checks.is_sequence(shifts) else shifts


def _arguments(planner: str, image: Spec, options: dict[str, Any]) -> tuple[dict[str, Spec], dict[str, Any]]:
    names = [p.name for p in inspect.signature(PLANNERS[planner]).parameters.values() if p.annotation is Spec]
    own = {key: value for key, value in options.items() if key != ALSO_GIVEN.get(planner)}
    if planner == "aggregate":
        weights = PLANNERS["cost_volume"](image, image, **options).shape
        return {"weights": image._replace(shape=weights), "values": image}, own
    if planner not in ADJOINTS:
        return dict.fromkeys(names, image), own
    function, argument = ADJOINTS[planner]
    forward = PLANNERS[function](
        image, **{key: value for key, value in options.items() if key not in ("reduce", "weights")}
    )
    own[argument] = image.shape if argument.endswith("shape") else tuple(forward.workload.along("x").values())
    inputs = {names[0]: image._replace(shape=forward.shape)}
    if own.get("weights") == "array":
        inputs["weights"] = Spec(tuple(forward.workload.along("k").values()), real_type(image.dtype))
        del own["weights"]
    elif checks.is_sequence(own.get("weights")):
        raise ValueError('weights must be "hann", "gaussian", or "array" for a table that is passed as a second input')
    return inputs, own


def _gradient(forward: Entry, index: int) -> Entry:
    """Its inputs are the result's gradient, then the forward inputs, less the one that the function is linear in."""
    w, names = forward.workload, list(forward.inputs)
    linear = w.op in ("extract", "combine")
    if index >= (1 if linear else 2):
        raise ValueError(f"grad must be {'0' if linear else '0 or 1'}, got {index}")
    if DTYPES[w.dtype].integral:
        raise ValueError(f"grad needs a floating-point dtype, got {w.dtype}")
    inputs = {"d_out": Spec(forward.plan.shape, w.dtype)} | {name: forward.inputs[name] for name in names[linear:]}
    kernel, operands = w.gradient(index)
    planned = Plan(kernel, tuple(["d_out", *names][i] for i in operands), forward.inputs[names[index]].shape)
    return forward._replace(inputs=inputs, plan=planned)
