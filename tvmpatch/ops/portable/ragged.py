"""The ragged operators, by the pixel that each tap of each row reads."""

from typing import Any

from ...core.dtypes import DTYPES, real_type
from .values import WIDER, Value


def extract(w: Any, image: Value, crops: Value, owners: Value) -> Value:
    pixels = image.cast(WIDER.get(w.dtype, w.dtype)).arrange(w.layout("nxc"))
    pixels = pixels.reshape({"p": w.volume("nx"), "c": w.channels}).pad({"p": (0, 1)})
    return pixels.take("p", _pixels(w, crops, owners))


def combine(w: Any, sequence: Value, crops: Value, owners: Value) -> Value:
    terms = sequence.cast("int64" if DTYPES[w.dtype].integral else real_type(w.dtype)).arrange(["r", "k0", "k1", "c"])
    taps = {"p": w.rows * w.volume("k")}
    places, terms = _pixels(w, crops, owners).reshape(taps), terms.reshape(taps | {"c": w.channels})
    sums = terms.zeros({"p": w.volume("nx") + 1, "c": w.channels}).add_at("p", places, terms)
    return sums.slice("p", 0, w.volume("nx")).reshape(w.layout("nxc"))


def _pixels(w: Any, crops: Value, owners: Value) -> Value:
    """The padding is one past the last."""
    own = crops.take("image", owners)
    first, height, width, _, across, top, left = (own.take("field", own.size(i)) for i in range(crops.axes["field"]))
    number, pixel, inside = own.count("r", 0, w.rows) - first, owners, []
    places = zip(w.axes, (number / across, number.apply("Mod", across)), (top, left), (height, width))
    for i, (axis, window, before, size) in enumerate(places):
        position = window * axis.stride - before + own.count(f"k{i}", 0, axis.kernel)
        pixel = pixel * own.size(axis.size) + position
        inside.append((position > -1) & (position < size))
    return pixel.where(inside[0] & inside[1], own.size(w.volume("nx"))).arrange(["r", "k0", "k1"])
