"""A function's arguments, from an entry that gives only its image's shape; and the other way round."""

import inspect
import math
from typing import Any

from ..api import checks, keywords
from ..core.dtypes import real_type
from ..core.plan import PLANNERS, Spec

# An adjoint's input is its forward function's result, and one of its arguments comes from the image's shape.
ADJOINTS = {
    "combine": ("extract", "size"),
    "fold": ("unfold", "output_size"),
    "sliding_window_transpose": ("sliding_window", "output_size"),
    "pack_col2patch": ("unpack_patch2col", "image_shape"),
    "sequence_rows_grad": ("sequence_rows", "input_shape"),
}
ALSO_GIVEN = {"combine": "kernel_size", "aggregate": "groups"}  # what their inputs' shapes would tell
COMMON = ("name", "op", "shape", "dtype", "inputs", "grad", "calls", "program_seconds")
NEEDED = inspect.Parameter.empty


def functions() -> dict[str, str]:
    """The planner of each public function that is one kernel."""
    return {planner.label: name for name, planner in PLANNERS.items() if planner.label != "correlation_grad"}


def planner_of(function: Any) -> str:
    return functions()[checks.word("op", function, [*functions(), "correlation_grad"])]


def arrays_of(planner: str) -> list[str]:
    return [p.name for p in inspect.signature(PLANNERS[planner].function).parameters.values() if p.annotation is Spec]


def of(planner: str, image: Spec, fields: dict[str, Any]) -> tuple[dict[str, Spec], dict[str, Any]]:
    """The arrays, and the other arguments."""
    return _arguments(planner, image, _options(planner, fields))


def described(planner: str, options: dict[str, Any], op: Any) -> dict[str, Any]:
    """An entry's fields for a planned call, but for its name and its image."""
    if planner == "correlation_gradient":
        planner, options = "correlation", options["options"]
    fields = {key: _plain(value) for key, value in options.items() if key not in ADJOINTS.get(planner, ())}
    if planner == "combine":
        fields |= {"kernel_size": list(op.along("k").values()), "weights": op.weights}
    if planner == "aggregate":
        fields["groups"] = _plain(op.groups)
    return {"op": PLANNERS[planner].label, **fields}


def _options(planner: str, fields: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(PLANNERS[planner].function).parameters.values()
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
    names = arrays_of(planner)
    own = {key: value for key, value in options.items() if key != ALSO_GIVEN.get(planner)}
    if planner == "aggregate":
        weights = PLANNERS["cost_volume"].function(image, image, **options).shape
        return {"weights": image._replace(shape=weights), "values": image}, own
    if planner not in ADJOINTS:
        return dict.fromkeys(names, image), own
    function, argument = ADJOINTS[planner]
    forward: Any = PLANNERS[function].function(
        image, **{key: value for key, value in options.items() if key not in ("reduce", "weights")}
    )
    own[argument] = image.shape if argument.endswith("shape") else tuple(forward.op.along("x").values())
    inputs = {names[0]: image._replace(shape=forward.shape)}
    if own.get("weights") == "array":
        inputs["weights"] = Spec(tuple(forward.op.along("k").values()), real_type(image.dtype))
        del own["weights"]
    elif checks.is_sequence(own.get("weights")):
        raise ValueError('weights must be "hann", "gaussian", or "array" for a table that is passed as a second input')
    return inputs, own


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
