"""Reading between pixels, and its adjoint. A read is one `GridSample` where the opset has it, and gathers elsewhere.

An image here has the axes n, c and its pixels'. Its points have the axes n, k and q, and their coordinates lie along i,
x first. A *position* is in pixels, and a *grid* runs from -1 to 1 across the image, as in PyTorch's `grid_sample`.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...core.dtypes import real_type
from ...core.geometry import Dim
from .patches import source
from .values import Value, are_known

FAR = 2**30  # This is beyond every image that a graph can hold.
LONGEST = 2**22  # `GridSample` works in float32, which cannot tell neighbouring pixels apart much farther out.
PADDINGS = {"zeros": "zeros", "replicate": "border", "reflect": "reflection"}  # A grid has other names for them.


def read_at(image: Value, positions: Value, pad_mode: str, shifts: np.ndarray | None = None) -> Value:
    """The image at those positions. `shifts` has a row for each tap k, which it adds to all of them."""
    size = _size_of(image)
    if pad_mode == "reflect" or not _has_grid_sample(image, positions):  # A grid cannot reflect in a single pixel.
        if shifts is not None:
            positions = positions + positions.constant(shifts, "ki")
        return _gathered(image, positions, pad_mode)
    # The shifts join the constant part of the grid, so that only one node is as large as all the taps.
    centres = 0.5 if shifts is None else shifts + 0.5
    names = "i" if shifts is None else "ki"
    if are_known(*size):
        scale = 2 / np.array(size[::-1])
        gain, offsets = positions.constant(scale, "i"), positions.constant(centres * scale - 1, names)
    else:
        gain = positions.constant(2) / positions.sizes(size[::-1], "i").cast(positions.dtype)
        offsets = gain * positions.constant(centres, "" if shifts is None else names) - 1
    return read(image, positions.clip(-2 * LONGEST, 2 * LONGEST) * gain + offsets, PADDINGS[pad_mode])


def read(image: Value, grid: Value, padding: str = "zeros", align_corners: bool = False) -> Value:
    """The image at the points of a grid, with the axes n, c, k and q."""
    size = _size_of(image)
    grid = grid.arrange("nkqi")
    if not _has_grid_sample(image, grid):
        extents = grid.sizes(size[::-1], "i").cast(grid.dtype)
        positions = (grid + 1) * (extents - 1) / 2 if align_corners else ((grid + 1) * extents - 1) / 2
        mirror = "reflect" if align_corners else "symmetric"
        return _gathered(image, positions, {"zeros": "zeros", "border": "replicate", "reflection": mirror}[padding])
    if len(size) == 1:  # `GridSample` takes it as an image of one row.
        image = image.arrange(["n", "c", "_", "x0"])
        grid = grid.pad({"i": (0, 1)})
    if len(size) == 3:
        grid = grid.arrange("n_kqi")
    found = image.grid_sample(grid, padding_mode=padding, align_corners=int(align_corners))
    return found.reshape({name: found.axes[name] for name in "nckq"})


def splat(values: Value, positions: Value, size: Sequence[Dim], pad_mode: str) -> Value:
    """The adjoint of `read_at`. A point at NaN adds nothing."""
    positions = positions.clip(-FAR, FAR)
    is_known = positions.sum("i") < 4 * FAR
    places, shares = _corners(positions, size, pad_mode, values.dtype)
    pixels = values.axes["n"] * math.prod(size)
    channels = {"c": values.axes["c"]}
    places = places.where(is_known, places.size(pixels))
    terms = (values * shares).arrange([*places.axes, "c"]).merged(*places.axes).renamed("n", "p")
    sums = values.zeros({"p": pixels + 1} | channels).add_at("p", places.merged(*places.axes).renamed("n", "p"), terms)
    image = {f"x{i}": extent for i, extent in enumerate(size)}
    return sums.slice("p", 0, pixels).reshape({"n": values.axes["n"]} | image | channels)


def _size_of(image: Value) -> list[Dim]:
    return list(image.axes.values())[2:]


def _has_grid_sample(image: Value, points: Value) -> bool:
    """Runtimes have it only for float32."""
    size = _size_of(image)
    opset = 20 if len(size) == 3 else 16
    is_too_long = any(are_known(extent) and extent > LONGEST for extent in size)
    return image.graph.opset >= opset and image.dtype == points.dtype == "float32" and not is_too_long


def _gathered(image: Value, positions: Value, pad_mode: str) -> Value:
    """The pixels become rows of channels, with a row of zeros after the last for all that lie outside."""
    _, _, *pixels = image.axes
    rows = image.arrange(["n", *pixels, "c"]).merged("n", *pixels).renamed("n", "p").pad({"p": (0, 1)})
    places, shares = _corners(positions.clip(-FAR, FAR), _size_of(image), pad_mode, image.dtype)
    return (rows.take("p", places) * shares).sum("u").arrange("nckq")


def _corners(positions: Value, size: Sequence[Dim], pad_mode: str, dtype: str) -> tuple[Value, Value]:
    """The rows of the pixels around each position, along the axis u, and their shares."""
    positions = positions.cast(max(positions.dtype, real_type(dtype)))
    whole = positions.apply("Floor")
    fractions = (positions - whole).cast(dtype)
    corners = whole.where(whole < 2 * FAR, 0).cast("int64")  # NaN has no integer.
    steps = np.array(list(itertools.product((0, 1), repeat=len(size))))
    batch = positions.axes["n"]

    places = corners.count("n", 0, batch)
    shares, insides = [], []
    for i, extent in enumerate(size):
        component = corners.size(len(size) - 1 - i)
        position = corners.take("i", component) + corners.constant(steps[:, i], "u")
        pixel = source(position, extent, "replicate" if pad_mode == "zeros" else pad_mode)
        places = places * places.size(extent) + pixel
        insides.append(pixel.apply("Equal", position, dtype="bool"))
        slopes, starts = (fractions.constant(each, "u") for each in (2 * steps[:, i] - 1, 1 - steps[:, i]))
        shares.append(fractions.take("i", component) * slopes + starts)
    if pad_mode == "zeros":
        for is_inside in insides:
            places = places.where(is_inside, places.size(batch * math.prod(size)))
    return places.arrange("nukq"), math.prod(shares[1:], start=shares[0])
