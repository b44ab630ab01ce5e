"""The ragged operators, by the pixel that each tap of each row reads."""

from typing import Any

from ...core.dtypes import DTYPES, real_type
from .values import WIDER, Value


def extract(op: Any, image: Value, crops: Value, owners: Value) -> Value:
    pixels = image.cast(WIDER.get(op.dtype, op.dtype)).arrange(op.layout("nxc"))
    pixels = pixels.reshape({"p": op.volume("nx"), "c": op.channels}).pad({"p": (0, 1)})
    return pixels.take("p", _pixels(op, crops, owners))


def combine(op: Any, sequence: Value, crops: Value, owners: Value) -> Value:
    terms = sequence.cast("int64" if DTYPES[op.dtype].integral else real_type(op.dtype)).arrange(["r", "k0", "k1", "c"])
    taps = {"p": op.rows * op.volume("k")}
    places = _pixels(op, crops, owners).reshape(taps)
    terms = terms.reshape(taps | {"c": op.channels})
    sums = terms.zeros({"p": op.volume("nx") + 1, "c": op.channels}).add_at("p", places, terms)
    return sums.slice("p", 0, op.volume("nx")).reshape(op.layout("nxc"))


def _pixels(op: Any, crops: Value, owners: Value) -> Value:
    """The padding is one past the last."""
    own = crops.take("image", owners)
    first, height, width, _, across, top, left = (own.take("field", own.size(i)) for i in range(crops.axes["field"]))
    number = own.count("r", 0, op.rows) - first
    pixel = owners
    inside = []
    places = zip(op.axes, (number / across, number.apply("Mod", across)), (top, left), (height, width))
    for i, (axis, window, before, size) in enumerate(places):
        position = window * axis.stride - before + own.count(f"k{i}", 0, axis.kernel)
        pixel = pixel * own.size(axis.size) + position
        inside.append((position > -1) & (position < size))
    return pixel.where(inside[0] & inside[1], own.size(op.volume("nx"))).arrange(["r", "k0", "k1"])
