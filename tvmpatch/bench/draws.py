"""Seeded calls that vary all that users vary."""

import contextlib
import math
import random
from typing import Any, NamedTuple

from ..core.dtypes import DTYPES
from ..workloads import entries
from ..workloads.entries import Entry

MOST_BYTES, MOST_PRODUCTS = 2**27, 2**29  # The slower baselines then take about a second.
FULL_HD = 1080 * 1920

# With their shares of the draws.
FUNCTIONS = {
    "unfold": 5,
    "fold": 4,
    "extract": 5,
    "combine": 5,
    "sliding_window": 1,
    "sliding_window_transpose": 1,
    "unpack_patch2col": 1,
    "pack_col2patch": 1,
    "im2sequence": 1,
    "extract_image_patches": 2,
    "correlation": 2,
    "spatial_correlation_sample": 1,
    "cost_volume": 4,
    "aggregate": 2,
}
MOVING = {"sample": 4, "lookup": 2, "na2d": 2, "na1d": 1}  # These take every sixth number.
BATCHES = (1, 1, 1, 2, 4, 8, 32)
CHANNELS = (1, 1, 2, 3, 3, 8, 16, 24, 32, 64, 96, 256)
TYPES = {"float32": 14, "float64": 1, "float16": 2, "bfloat16": 2, "uint8": 1}
TAPS = {1: 2, 2: 4, 3: 12, 4: 3, 5: 4, 7: 4, 8: 3, 11: 1, 16: 3, 32: 2, 64: 2, 128: 1, 256: 1, 400: 1, 512: 1, 1024: 1}
ORDERS = {"ncko": 4, "ncok": 2, "nock": 2, "nokc": 2, "ckno": 1}
MODES = {"zeros": 5, "reflect": 2, "replicate": 1, "circular": 1}


class Draw(NamedTuple):
    entry: Entry
    tensors: bool  # Otherwise it takes NumPy arrays.
    training: bool
    changing: bool  # If so, the program has used other image sizes.
    last_format: bool  # If so, the image is a tensor in PyTorch's channels_last format.

    @property
    def description(self) -> str:
        fields = self.entry.fields
        options = [
            f"{key}={value}".replace(" ", "") for key, value in fields.items() if key not in ("name", "op", "shape")
        ]
        marks = {"tensors": self.tensors, "training": self.training, "changing sizes": self.changing}
        marks["channels_last format"] = self.last_format
        return "; ".join([" ".join([self.entry.summary, *options]), *(mark for mark, on in marks.items() if on)])


def draw(seed: int, number: int) -> Draw:
    """The call with this number in a seed's sequence. Every sixth has a moving window."""
    rng = random.Random(f"{seed} {number}")
    if number % 6 == 5:
        return _moving(rng, number)
    function, dtype = _among(rng, FUNCTIONS), _among(rng, TYPES)
    while True:
        with contextlib.suppress(ValueError):  # No window fits.
            entry = entries.parse({"name": str(number), "op": function, **_fields(rng, function, dtype)})
            op: Any = entry.op
            modest = getattr(op, "pad_mode", "zeros") == "zeros" or all(a.span < 2 * a.size for a in op.axes)
            if op.nbytes <= MOST_BYTES and op.products <= MOST_PRODUCTS and modest:
                break
    tensors = rng.random() < 0.65 or dtype == "bfloat16"
    training = tensors and DTYPES[dtype].kind == "float" and rng.random() < 0.45
    image = entry.inputs[entry.plan.operands[-1]].shape == tuple(op.layout("ncx").values()) and len(op.axes) == 2
    return Draw(entry, tensors, training, rng.random() < 0.2, tensors and image and rng.random() < 0.15)


def _moving(rng: random.Random, number: int) -> Draw:
    """In float32, as `grid_sample` takes its positions in the image's type."""
    function = _among(rng, MOVING)
    while True:
        with contextlib.suppress(ValueError):  # The window does not fit.
            entry = entries.parse({"name": str(number), "op": function, **_moving_fields(rng, function)})
            if entry.op.nbytes <= MOST_BYTES and entry.op.flops <= MOST_PRODUCTS // 4:
                # The baselines store every term.
                break
    tensors = rng.random() < 0.65
    return Draw(entry, tensors, tensors and rng.random() < 0.45, rng.random() < 0.2, False)


def _moving_fields(rng: random.Random, function: str) -> dict[str, Any]:
    """A workload entry's fields for a moving window."""
    rank = int(function[2]) if function.startswith("na") else _among(rng, {1: 1, 2: 8, 3: 1})
    batch = rng.choice(BATCHES)
    channels = rng.choice(CHANNELS)
    size = _size(rng, rank)
    if function.startswith("na"):
        window = {"kernel_size": rng.choice([3, 5, 7, 7, 13, 63][: 7 - rank]), "dilation": rng.choice([1, 1, 1, 2])}
        return {"shape": [batch, *size, rng.choice([1, 2, 4, 8]), rng.choice([16, 32, 32, 64])], **window}
    groups = rng.choice([each for each in (1, 1, 1, 2, 8) if channels % each == 0])
    fields = {
        "shape": [batch, channels, *size],
        "groups": groups,
        "pad_mode": rng.choice(["zeros", "zeros", "replicate"]),
    }
    if function == "lookup":
        reach = rng.choice([1, 2, 3, 4][: 7 - 2 * rank + 1])
        return fields | {"shifts": [-reach, reach + 1, 1]}
    fields |= {"taps": rng.choice([1, 1, 4, 9]), "weighted": rng.random() < 0.4, "reduce": rng.choice([None, "sum"])}
    fields |= {"points": [rng.choice([200, 5000])]} if rng.random() < 0.25 else {}
    return fields | ({"shape": [batch, *size, channels], "channels_last": True} if rng.random() < 0.3 else {})


def _size(rng: random.Random, rank: int) -> list[int]:
    pixels = math.exp(rng.uniform(math.log(64), math.log(FULL_HD)))
    stretch = rng.uniform(1, 1.8)
    return [max(round((pixels / stretch) ** (1 / rank) * (stretch if i == rank - 1 else 1)), 2) for i in range(rank)]


def _among(rng: random.Random, shares: dict[Any, int]) -> Any:
    return rng.choices(list(shares), list(shares.values()))[0]


def _fields(rng: random.Random, function: str, dtype: str) -> dict[str, Any]:
    """A workload entry's fields for a sliding window."""
    any_rank = function in ("unfold", "fold", "extract", "combine", "cost_volume", "aggregate")
    rank = _among(rng, {1: 2, 2: 7, 3: 1}) if any_rank else 2
    size = _size(rng, rank)
    batch = rng.choice(BATCHES)
    channels = rng.choice(CHANNELS)
    fields: dict[str, Any] = {"shape": [batch, channels, *size]} | ({} if dtype == "float32" else {"dtype": dtype})
    if function in ("correlation", "spatial_correlation_sample", "cost_volume", "aggregate"):
        return fields | _shifts(rng, function, rank, channels)
    kernel = [_among(rng, TAPS)] * rank if rng.random() < 0.85 else [_among(rng, TAPS) for _ in size]
    kind = rng.randrange(6)
    dilation = rng.choice([1] * 8 + [2, 3])
    stride = [max([1, 1, 2, k // 4, k // 2, k][kind], 1) for k in kernel]
    pads = [k // 2 * dilation for k in kernel] if rng.random() < 0.65 else 0
    if function in ("unpack_patch2col", "pack_col2patch"):
        return fields | {"patch_size": kernel, "stride": stride, "dilation": dilation}
    if function == "im2sequence":
        return fields | {"kernels": kernel, "strides": stride, "paddings": pads}
    last = {"shape": [batch, *size, channels]}
    if function == "extract_image_patches":
        window = {"ksizes": kernel, "strides": stride, "rates": dilation, "padding": "SAME" if pads else "VALID"}
        return fields | last | window
    fields |= {"kernel_size": kernel, "stride": stride, "padding": pads, "dilation": dilation}
    options = {
        "pad_mode": _among(rng, MODES) if pads else "zeros",
        "order": _among(rng, ORDERS),
        "reduce": rng.choice(["sum", "mean"]) if dtype != "uint8" else "sum",
        "weights": rng.choice([None, None, "hann", "gaussian"]) if dtype != "uint8" else None,
    }
    taken = {"unfold": ["pad_mode"], "fold": ["reduce"], "extract": ["pad_mode", "order"], "combine": list(options)}
    fields |= {key: options[key] for key in taken.get(function, ()) if options[key]}
    if function in ("extract", "combine") and rng.random() < 0.25:
        fields |= last | {"channels_last": True}
    return fields


def _shifts(rng: random.Random, function: str, rank: int, channels: int) -> dict[str, Any]:
    """The arguments of a correlation."""
    reach = rng.choice([1, 2, 3, 4, 4, 10][: 8 - 2 * rank + 2])
    step = rng.choice([1, 1, 1, 2])
    kernel = rng.choice([1, 1, 1, 1, 3, 3, 5, 9, 15])
    stride = rng.choice([1, 1, 1, 1, 2])
    metric = rng.choice(["dot", "dot", "dot", "l1"])
    if function == "correlation":
        most = reach * step
        window = {"kernel_size": kernel, "stride1": stride, "padding": most + kernel // 2}
        return window | {"max_displacement": most, "stride2": step, "is_multiply": metric == "dot"}
    window = {"kernel_size": kernel, "stride": stride, "padding": kernel // 2}
    if function == "spatial_correlation_sample":
        return window | {"patch_size": 2 * reach + 1, "dilation_patch": step}
    shifts = [[-reach * step, reach * step + 1, step]] * rank
    if rng.random() < 0.25:  # These are a stereo pair's shifts.
        shifts = [[0, 1, 1]] * (rank - 1) + [[0, -rng.choice([16, 48, 64]), -1]]
    shared = {"shifts": shifts, "groups": rng.choice([g for g in (1, 1, 1, 2, 8) if channels % g == 0])}
    return shared if function == "aggregate" else shared | window | {"metric": metric, "normalize": rng.random() < 0.5}
