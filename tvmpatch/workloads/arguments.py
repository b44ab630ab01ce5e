"""A function's arguments, from an entry that gives only its image's shape; and the other way round."""

import inspect
import math
from typing import Any

from ..api import checks, keywords
from ..core.plan import NEEDED, PLANNERS, Spec

COMMON = ("name", "op", "shape", "dtype", "inputs", "grad", "layout", "calls", "program_seconds")


def functions() -> dict[str, str]:
    """The planner of each public function that is one kernel."""
    return {planner.label: name for name, planner in PLANNERS.items() if planner.listed}


def planner_of(function: Any) -> str:
    return functions()[checks.word("op", function, [*functions(), "correlation_grad"])]


def arrays_of(planner: str) -> list[str]:
    return [p.name for p in inspect.signature(PLANNERS[planner].function).parameters.values() if p.annotation is Spec]


def of(planner: str, image: Spec, fields: dict[str, Any]) -> tuple[dict[str, Spec], dict[str, Any]]:
    """The arrays, and the other arguments."""
    return PLANNERS[planner].form.arguments(arrays_of(planner), image, _options(planner, fields))


def described(planner: str, options: dict[str, Any], op: Any) -> dict[str, Any]:
    """An entry's fields for a planned call, but for its name and its image."""
    fields = PLANNERS[planner].form.fields(options, op)
    return {"op": PLANNERS[planner].label} | {key: _plain(value) for key, value in fields.items()}


def _options(planner: str, fields: dict[str, Any]) -> dict[str, Any]:
    """An entry's arguments that are no arrays, as the function takes them."""
    parameters = inspect.signature(PLANNERS[planner].function).parameters.values()
    form = PLANNERS[planner].form
    known = {p.name: p.default for p in parameters if p.annotation is not Spec and p.name not in form.implied}
    known |= form.extra
    options = keywords.translated(fields["op"], {key: value for key, value in fields.items() if key not in COMMON})
    unknown = [key for key in options if key not in known]
    if unknown:
        raise ValueError(f"unknown key {unknown[0]!r}; {fields['op']} takes {', '.join([*known, *COMMON])}")
    missing = [key for key, default in known.items() if default is NEEDED and key not in options]
    if missing:
        raise ValueError(f"the key {missing[0]!r} is missing")
    if "shifts" in options:
        options["shifts"] = _ranges(options["shifts"])
    for key in ("fill", "pad_value"):  # JSON has no infinity, NaN or complex numbers, so they are text.
        text = options.get(key)
        if isinstance(text, str):
            options[key] = complex(text) if "j" in text else float(text)
    return options


def _ranges(shifts: Any) -> Any:
    """Read one [start, stop, step] for each axis, or one for all."""
    if checks.is_sequence(shifts) and len(shifts) in (2, 3) and all(type(item) is int for item in shifts):
        return range(*shifts)
    return [_ranges(item) for item in shifts] if checks.is_sequence(shifts) else shifts


def _plain(value: Any) -> Any:
    """An argument as a workload file has it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, range):
        return [value.start, value.stop, value.step]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | int | None):
        return value
    if hasattr(value, "__index__"):
        return int(value)
    return float(value) if not isinstance(value, complex) and math.isfinite(value) else str(value)
