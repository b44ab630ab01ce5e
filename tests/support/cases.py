"""Seeded random calls, each with the oracle's result."""

import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.support import oracle
from tvmpatch.api.sequence import ragged_tables
from tvmpatch.core.dtypes import DTYPES, real_type
from tvmpatch.core.op import Op
from tvmpatch.core.plan import Spec, plan
from tvmpatch.tiling.grid import Layout
from tvmpatch.tiling.kernels import Row, Window, row_op

AWKWARD = (1, 2, 5, 7, 16, 17, 33)
REAL = [name for name in DTYPES if not name.startswith("complex")]
KINDS = ("extract", "combine", "cost_volume", "gradient", "aggregate", "scaled extract")
STYLES = {"small": 76, "long window": 14, "long sum": 5, "large image": 5}  # with their shares of the draws


@dataclass
class Case:
    description: str
    op: Op
    inputs: list
    expected: np.ndarray
    canvas: np.ndarray | None = None  # what a kernel that works in place starts from

    def check(self, result, rounds_weights=False):
        """Several results lie end to end, and are checked to the precision of the narrowest. Tensor cores take a sum's
        weights in the half type, so each term then has that type's rounding, and not only the result."""
        if isinstance(result, list) and len(result) > 1:
            result = np.concatenate([np.ravel(each).astype(float) for each in result])
        result = np.reshape(result, self.expected.shape)
        dtype = min((each.dtype for each in self.op.results), key=lambda name: (DTYPES[name].size, name))
        if self.expected.dtype == object:  # exact integers; a sum wraps as NumPy's does
            assert not np.any((result.astype(object) - self.expected) % 2**64), self.description
        elif self.is_copy:
            assert result.tobytes() == self.expected.tobytes(), self.description
        elif DTYPES[dtype].integral:  # a weighted mean, rounded
            assert np.all(abs(result - self.expected) <= 0.501), self.description
        else:
            rounding = {"float16": 1e-3, "bfloat16": 8e-3}.get(dtype, 0)
            summing = 1e-13 if real_type(self.op.dtype) == real_type(dtype) == "float64" else 2e-6
            expected, result = self.expected, result.astype(self.expected.dtype)
            finite = np.isfinite(expected)
            if dtype == "float16":  # a sum past its range is rightly infinite
                result, expected = (np.where(finite, x.clip(-65504, 65504), x) for x in (result, expected))
            if self.op.name == "aggregate":  # it adds up the weights first, which can turn a NaN into an infinity
                result, expected = (np.where(np.isinf(x), np.nan, x) for x in (result, expected))
            scale = 1 + np.abs(self.expected[finite]).max(initial=0)
            of_terms = 4 * summing + (rounding / 2 if rounds_weights else 0)
            np.testing.assert_allclose(result, expected, rounding, of_terms * scale, err_msg=self.description)

    @property
    def is_copy(self):
        op = self.op
        return getattr(op, "reduce", None) == "pick" or (
            op.name.endswith("extract") and op.weights is None and op.reduce == "sum"
        )


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def values(rng, shape, dtype, full_range=False):
    generator, kind = np.random.default_rng(rng.getrandbits(32)), DTYPES[dtype].kind
    if kind in ("int", "uint"):
        info = np.iinfo(dtype)
        return generator.integers(*((info.min, info.max) if full_range else (max(info.min, -9), 9)), shape, dtype, True)
    data = generator.uniform(-4, 4, shape)
    data = np.where(generator.random(shape) < 0.3, data.round(), data)  # so that l1 meets ties
    if kind == "complex":
        data = data + 1j * generator.standard_normal(shape)
    return data > 0 if kind == "bool" else data.astype(numpy_type(dtype))


def draw_window(rng, rank, crop=False):
    while True:
        size = [rng.choice(AWKWARD[: 7 if rank < 3 or i == 2 else 4]) for i in range(rank)]
        size[-1] = rng.choice([size[-1]] * 5 + [70, 150 if rank < 3 else 40])
        kernel = [rng.choice((1, 1, 2, 3) if crop or rank == 3 else (1, 2, 3, 3, 4, 7, 18)) for _ in size]
        stride = [rng.choice((1, 1, 1, 2, 2, 3, 4, 19)) for _ in size]
        dilation = [rng.choice((1, 1, 1, 2, 3, 6)) for _ in size]
        pairs = [(rng.randint(-2 * crop, 4), rng.choice((-crop, 0, 1, 3, 9))) for _ in size]
        padding = rng.choice((0, 1, "same", "cover", "valid", pairs, pairs, pairs))
        if (
            0
            < taps_in_all(size, kernel, window := {"stride": stride, "padding": padding, "dilation": dilation})
            < 20_000
        ):
            return size, kernel, window


def taps_in_all(size, kernel, window):
    return math.prod([max(count, 0) for count in oracle.geometry(size, kernel, **window)[-1]] + kernel)


def planned(function, options, **arrays):
    return plan(function, {name: Spec(x.shape, x.dtype.name) for name, x in arrays.items()}, options).op


def draw(seed, kind=None, dtype=None, order=None, style=None, growth=(0, 0, 0), most=4_000_000):
    """One seed gives one window at every `growth`, which is added to the image's size. A long sum has `most` terms."""
    rng, twist = random.Random(seed), random.Random(f"twist {seed}")
    kind, rank = kind or rng.choice(KINDS), rng.choice((1, 2, 2, 2, 3))
    usual = ["float32"] * 10
    if kind in ("extract", "combine"):
        dtype = dtype or rng.choice(usual + list(DTYPES))
    elif kind == "scaled extract":
        dtype = dtype or rng.choice(usual + [name for name in DTYPES if not DTYPES[name].integral])
    else:
        dtype = dtype or rng.choice(usual + REAL)
    style = style or twist.choices(list(STYLES), list(STYLES.values()))[0]
    drawing = Drawing(rng, twist, kind, rank, dtype, style, twist.random() < 0.3, growth[-rank:], most)
    with np.errstate(invalid="ignore", over="ignore"):
        drawn = drawing.patches(order) if "extract" in kind or kind == "combine" else drawing.shifts()
    if kind in KINDS[2:5] and twist.random() < 0.25:
        drawn = _with_channels_last(*drawn)
    return Case(f"seed {seed}, {style}: {drawn[0].key}", *drawn)


def _with_channels_last(op, inputs, expected):
    *inputs, expected = (
        np.ascontiguousarray(np.moveaxis(x, 1, -1)) if "c" in buffer.axes else x
        for x, buffer in zip([*inputs, expected], [*op.inputs, op.output])
    )
    return op.replace(channels_last=True), inputs, expected


def draw_banded(seed):
    """A correlation or one of its gradients, of a kind that tensor cores can take."""
    rng = random.Random(seed)
    drawing = Drawing(
        rng, rng, "cost_volume", 2, rng.choice(("float16", "bfloat16")), "small", rng.random() < 0.4, (), 0
    )
    groups, width = rng.choice((1, 1, 2)), rng.choice((1, 7, 8, 12, 16, 18, 40))
    a, b = drawing.values((2, 1, groups * rng.choice((16, 32, 48)), rng.choice((1, 3, 9)), width))
    steps = [(rng.randint(-12, 3), rng.choice((1, 1, 2, 3)), rng.choice((1, 2, 5, most))) for most in (6, 13)]
    shifts = [range(first, first + step * count, step) for first, step, count in steps]
    options = {"shifts": shifts, "groups": groups, "normalize": rng.random() < 0.5}
    op, which = planned("cost_volume", options, a=a, b=b), rng.randrange(3)
    with np.errstate(invalid="ignore"):
        if which == 2:
            return Case(f"seed {seed}: {op.key}", op, [a, b], oracle.cost_volume(a, b, **options))
        d_out, op = drawing.values(op.output.shape), op.gradients["ab"[which]].op
        expected = oracle.cost_volume_grad(d_out, a, b, **options)[which]
    return Case(f"seed {seed}: {op.key}", op, [d_out, (b, a)[which]], expected)


def draw_ragged(seed):
    """Images of their own sizes on one canvas, forwards or backwards."""
    rng, least = random.Random(seed), None
    while not least:
        canvas, kernel, window = draw_window(rng, 2)
        window["dilation"] = 1
        sizes = [[rng.randint(1, n) for n in canvas] for _ in range(3)]
        least = [size for size in sizes if taps_in_all(size, kernel, window)]
    sizes, dtype = [*least, canvas], rng.choice(["float32"] * 5 + list(DTYPES))
    x, options = values(rng, (len(sizes), rng.choice((1, 3, 17)), *canvas), dtype), {**window, "order": "nock"}
    pieces = [oracle.extract(x[i : i + 1, :, :h, :w], kernel, **options) for i, (h, w) in enumerate(sizes)]
    rows = np.concatenate([each.reshape(-1, *each.shape[3:]) for each in pieces])
    arguments = {"kernels": kernel, "strides": window["stride"], "paddings": window["padding"]}
    crops, owners, offsets = ragged_tables(Spec(x.shape, dtype), x, sizes, 1, **arguments)
    w = planned("ragged_rows", arguments, x=x, crops=crops, owners=owners)
    if rng.random() < 0.5:
        return Case(f"seed {seed}: {w.key}", w, [x, crops, owners], rows)
    rows = values(rng, rows.shape, dtype)
    parts = [
        oracle.combine(rows[start:stop].reshape(piece.shape), size, **options)
        for start, stop, piece, size in zip(offsets, offsets[1:], pieces, sizes)
    ]
    expected = np.zeros(x.shape, parts[0].dtype)
    for image, part, (height, width) in zip(expected, parts, sizes):
        image[:, :height, :width] = part[0]
    w = w.gradients["image"].op
    return Case(f"seed {seed}: {w.key}", w, [rows, crops, owners], expected)


def draw_blend(seed):
    """A row of tiles, somewhere on a canvas that already holds something."""
    rng = random.Random(seed)
    rank, dtype, last = rng.choice((1, 2, 2, 3)), rng.choice(["float32"] * 6 + list(DTYPES)), rng.random() < 0.4
    size = (*(rng.choice((1, 3, 8, 20)) for _ in range(rank - 1)), rng.choice((1, 5, 16, 33, 64, 100)))
    window, count = Window(size, rng.randint(max(size[-1] // 9, 1), size[-1]), Layout(last)), rng.choice((1, 2, 5))
    fields = {"weights": rng.choice(("lines", "array")), "reduce": rng.choice(("sum", "sum", "pick"))}
    kernel = row_op("blend", window, dtype, rng.choice((1, 2, 3, 8, 17)), **fields)
    box = window.box(Row(0, [rng.choice((0, 0, 3)) for _ in size], count))
    axes = [
        axis._replace(size=span.stop + rng.choice((0, 0, 2)), before=-span.start)
        for axis, span in zip(kernel.axes, box)
    ]
    op = kernel.replace(axes=(*axes[:-1], axes[-1]._replace(windows=count)))
    tiles, *shares = (values(rng, buffer.shape, buffer.dtype, fields["reduce"] == "pick") for buffer in op.inputs)
    canvas = values(rng, op.output.shape, op.output.dtype)
    if fields["reduce"] == "pick":  # from the first tile, onto zeros
        canvas[window.layout.arrange(0, slice(None), box)] = 0
        shares = [(each > -2).astype(each.dtype) for each in shares]
        shares[-1].reshape(count, -1)[1:] = 0
    expected = oracle.blend(canvas, tiles, shares, [span.start for span in box], window.stride, last, fields["reduce"])
    return kernel, Case(f"seed {seed}: {op.key}", op, [tiles, *shares], expected, canvas)


@dataclass
class Drawing:
    rng: random.Random  # draws a small call
    twist: random.Random  # stretches it to its style, and spoils its values
    kind: str
    rank: int
    dtype: str
    style: str
    spoilt: bool
    growth: tuple
    most: int

    def values(self, shape, full_range=False):
        x, generator = (
            values(self.rng, shape, self.dtype, full_range),
            np.random.default_rng(self.twist.getrandbits(32)),
        )
        if DTYPES[self.dtype].kind != "float":
            return x
        if self.style == "long sum":  # terms of one sign are those that a running sum loses
            return abs(x) if generator.random() < 0.5 else np.full_like(x, generator.random())
        if self.spoilt:  # a few anywhere, and the corners, which windows most often miss
            places = [*generator.integers(0, x.size, 1 + min(x.size // 200, 20)), *generator.choice([0, -1], 1)]
            x.flat[places] = generator.choice([np.nan, np.inf, -np.inf], len(places))
        return x

    def window(self, crop=False):
        while True:
            size, kernel, window = draw_window(self.rng, self.rank, crop)
            if self.style == "long window":
                self._lengthen(size, kernel, window)
            elif self.style == "large image":
                size = [self.twist.randint(n // 2, n) for n in ([60_000], [200, 700], [12, 40, 150])[self.rank - 1]]
            elif self.style == "long sum":
                size, kernel, window = self._one_window() if crop else self._vast_padding()
            room = self.most if self.style == "long sum" else self.most // (40 if crop else 10)
            if 0 < taps_in_all(size, kernel, window) <= max(room, 60_000):
                return [n + more for n, more in zip(size, self.growth)], kernel, window

    def _lengthen(self, size, kernel, window):
        choice, i = self.twist.choice, self.twist.randrange(self.rank)
        taps = kernel[i] = choice((32, 64, 255, 257, 400, 512, 1000, 2048))
        stride = window["stride"][i] = choice((1, 3, 16, 160, taps // 4, taps // 2, taps, taps + 3))
        window["dilation"][i] = choice((1, 1, 1, 2))
        size[i] = choice((taps // 3, taps, 2 * taps)) + stride * choice((0, 1, 5, 21)) + choice((0, 1, 7))
        if isinstance(window["padding"], list):
            window["padding"][i] = choice((0, taps // 2, taps - 1)), choice((0, taps // 2))

    def _side(self, terms):
        return int((terms * self.twist.uniform(0.3, 1)) ** (1 / self.rank))

    def _one_window(self):
        kernel = [self._side(self.most // 4) for _ in range(self.rank)]
        return [k + (i == 0) for i, k in enumerate(kernel)], kernel, {"stride": 1, "padding": 0, "dilation": 1}

    def _vast_padding(self):
        size, kernel = ([self.twist.choice((1, 2, 3)) for _ in range(self.rank)] for _ in range(2))
        return (
            size,
            kernel,
            {"stride": 1, "padding": [self._side(self.most // 2) // (2 * k) for k in kernel], "dilation": 1},
        )

    def patches(self, order):
        rng, kind, small = self.rng, self.kind, self.style == "small"
        size, kernel, window = self.window()
        batch, channels, last = rng.choice((1, 2, 3)), rng.choice((1, 2, 3, 8, 17)), rng.random() < 0.35
        if not small:
            batch, channels = 1 + (batch == 3), 1 if self.style == "long sum" else min(channels, 3)
        order = order or rng.choice(["ncko", "ncko", "ncok", "nokc", "nock", "ckno", "".join(rng.sample("ncko", 4))])
        pad_mode = rng.choice(("zeros",) * 3 + tuple(oracle.NUMPY_MODES))
        if self.style == "long sum":
            pad_mode = self.twist.choice(list(oracle.NUMPY_MODES))
        options = {**window, "pad_mode": pad_mode, "channels_last": last, "order": order}
        x = self.values((batch, *size, channels) if last else (batch, channels, *size), full_range=True)
        if kind == "extract":
            constant = rng.choice((0, 1)) if pad_mode == "zeros" else 0
            if constant and not DTYPES[self.dtype].integral:
                constant = self.twist.choice((-0.0, 0.1, -math.inf, math.nan))
            options |= {"kernel_size": kernel, "pad_value": constant}
            return planned("extract", options, x=x), [x], oracle.extract(x, **options)
        weights = rng.choice(
            (None, None, None, "hann", "gaussian", "array") if kind == "combine" else ("hann", "array")
        )
        patches = self.values(oracle.extract(x, kernel, **options).shape, full_range=weights is None)
        blend = {"reduce": rng.choice(("sum", "mean")), "weights": weights}
        if kind == "scaled extract" and blend["reduce"] == "mean" and self.twist.random() < 0.3:
            weights = blend["weights"] = None
        extra = {"weights": self._table(kernel, blend["reduce"])} if weights == "array" else {}
        named = {name: value for name, value in blend.items() if name not in extra}
        op = planned("combine", {"size": size, **options, **named}, patches=patches, **extra)
        tables = [table.astype(op.inputs[1].dtype) for table in extra.values()]
        if kind == "combine":
            return op, [patches, *tables], oracle.combine(patches, size, **options, **blend | extra)
        return op.gradients["patches"].op, [x, *tables], oracle.combine_grad(x, kernel, **options, **blend | extra)

    def _table(self, kernel, reduce):
        """A mean's may have zeros, or be too small to multiply by."""
        table = abs(values(self.rng, kernel, "float32"))
        forms = [table + 0.5, table * (table > 2), table * np.float32(1e-42)]
        return self.twist.choice(forms if reduce == "mean" else forms[:1])

    def shifts(self):
        rng, rank, long = self.rng, self.rank, self.style == "long sum"
        size, kernel, window = self.window(crop=True)
        groups = rng.choice((1, 1, 2, 3))
        shape = (rng.choice((1, 2)), groups * rng.choice((1, 2, 5, 9)), *size)
        shifts = []
        for _ in size:
            start, step = rng.randint(-6, 3), rng.choice((1, 1, 1, 2, -1, -3))
            shifts.append(range(start, start + step * rng.choice((1, 2, 3, 5, 9, 13)[: 8 - 2 * rank + 1]), step))
        if self.style != "small":
            groups = 1 if long else min(groups, 2)
            shape, shifts = (
                (1, min(shape[1] // groups + 1, 3) * groups, *size),
                [each[: 2 if long else 3] for each in shifts],
            )
        over = self.twist.choice(("taps", "taps", "channels")) if self.kind == "cost_volume" else "shifts"
        if long and over == "channels":
            shape, kernel = (1, self._side(self.most // 100) ** rank, *([3] * rank)), [2] * rank
        elif long and over == "shifts":
            half = self._side(2000) // 2
            shape, kernel, shifts = (1, 2, *[half + 2] * rank), [2] * rank, [range(-half, half)] * rank
        a, b = self.values(shape), self.values(shape)
        if self.kind == "aggregate":
            weights = self.values((shape[0], groups, *map(len, shifts), *shape[2:]))
            op = planned("aggregate", {"shifts": shifts}, weights=weights, values=a)
            return op, [weights, a], oracle.aggregate(weights, a, shifts)
        options = {"shifts": shifts, "groups": groups, "metric": rng.choice(("dot", "dot", "l1"))}
        options |= {"normalize": rng.random() < 0.5, "fill": rng.choice((None, None, -math.inf, 2.5))}
        if rng.choice((False, True)) or self.style.startswith("long"):
            options |= {"kernel_size": kernel, **window}
        op = planned("cost_volume", options, a=a, b=b)
        if self.kind == "cost_volume":
            return op, [a, b], oracle.cost_volume(a, b, **options)
        index, dy = rng.randrange(2), self.values(op.output.shape)
        gradient, operands, _ = op.gradients["ab"[index]]
        return (
            gradient,
            [{"d_out": dy, "a": a, "b": b}[name] for name in operands],
            oracle.cost_volume_grad(dy, a, b, **options)[index],
        )
