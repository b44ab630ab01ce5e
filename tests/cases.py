"""Seeded random calls, each with the oracle's result, and a way to run one on any schedule between guard pages."""

import ctypes
import math
import mmap
import random
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np
import oracle

from tvmpatch import compiler, schedules
from tvmpatch.api.plan import Spec, plan
from tvmpatch.compiler.lower import new_schedule
from tvmpatch.core.dtypes import DTYPES
from tvmpatch.core.workload import Workload

AWKWARD = (1, 2, 5, 7, 16, 17, 33)
REAL = [name for name in DTYPES if not name.startswith("complex")]
KINDS = ("extract", "combine", "cost_volume", "gradient", "aggregate", "scaled extract")


@dataclass
class Case:
    description: str
    workload: Workload
    inputs: list
    expected: np.ndarray

    def check(self, result):
        result, dtype = result.reshape(self.expected.shape), self.workload.output.dtype
        if self.expected.dtype == object:  # exact integers; a sum wraps as NumPy's does
            assert not np.any((result.astype(object) - self.expected) % 2**64), self.description
        elif self.expected.dtype == result.dtype and self.workload.op == "extract" and self.is_copy:
            assert result.tobytes() == self.expected.tobytes(), self.description
        elif DTYPES[dtype].integral:  # a weighted mean, rounded
            assert np.all(abs(result - self.expected) <= 0.501), self.description
        else:
            rounding = {"float16": 1e-3, "bfloat16": 8e-3}.get(dtype, 0)
            summing = 1e-13 if DTYPES[dtype].storage == "float64" else 2e-6
            scale = 1 + np.abs(self.expected[np.isfinite(self.expected)]).max(initial=0)
            result = result.astype(self.expected.dtype)
            np.testing.assert_allclose(result, self.expected, rounding, 4 * summing * scale, err_msg=self.description)

    @property
    def is_copy(self):
        return self.workload.weights is None and self.workload.reduce == "sum"


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def values(rng, shape, dtype, full_range=False):
    generator, kind = np.random.default_rng(rng.getrandbits(32)), DTYPES[dtype].kind
    if kind in ("int", "uint"):
        info = np.iinfo(dtype)
        return generator.integers(*((info.min, info.max) if full_range else (max(info.min, -9), 9)), shape, dtype, True)
    data = generator.integers(-16, 17, shape) / 4  # few values, so that l1 meets ties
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
        counts = oracle.geometry(size, kernel, stride, padding, dilation)[-1]
        if min(counts) >= 1 and math.prod(counts + kernel) < 20_000:
            return size, kernel, {"stride": stride, "padding": padding, "dilation": dilation}


def planned(function, options, **arrays):
    return plan(function, {name: Spec(x.shape, x.dtype.name) for name, x in arrays.items()}, options).workload


def draw(seed, kind=None, dtype=None, order=None):
    rng = random.Random(seed)
    kind, rank = kind or rng.choice(KINDS), rng.choice((1, 2, 2, 2, 3))
    usual = ["float32"] * 10
    if kind in ("extract", "combine"):
        dtype = dtype or rng.choice(usual + list(DTYPES))
    elif kind == "scaled extract":
        dtype = dtype or rng.choice(usual + [name for name in DTYPES if not DTYPES[name].integral])
    else:
        dtype = dtype or rng.choice(usual + REAL)
    drawn = (
        _draw_patches(rng, kind, rank, dtype, order)
        if "extract" in kind or kind == "combine"
        else _draw_shifts(rng, kind, rank, dtype)
    )
    return Case(f"seed {seed}: {drawn[0].key}", *drawn)


def _draw_patches(rng, kind, rank, dtype, order):
    size, kernel, window = draw_window(rng, rank)
    batch, channels, last = rng.choice((1, 2, 3)), rng.choice((1, 2, 3, 8, 17)), rng.random() < 0.35
    order = order or rng.choice(["ncko", "ncko", "ncok", "nokc", "nock", "ckno", "".join(rng.sample("ncko", 4))])
    options = {
        **window,
        "pad_mode": rng.choice(("zeros",) * 3 + tuple(oracle.NUMPY_MODES)),
        "channels_last": last,
        "order": order,
    }
    x = values(rng, (batch, *size, channels) if last else (batch, channels, *size), dtype, full_range=True)
    if kind == "extract":
        options |= {"kernel_size": kernel, "pad_value": rng.choice((0, 1)) if options["pad_mode"] == "zeros" else 0}
        return planned("extract", options, x=x), [x], oracle.extract(x, **options)
    weights = rng.choice((None, None, None, "hann", "gaussian", "array") if kind == "combine" else ("hann", "array"))
    patches = values(rng, oracle.extract(x, kernel, **options).shape, dtype, full_range=weights is None)
    blend = {"reduce": rng.choice(("sum", "mean")), "weights": weights}
    extra = {"weights": abs(values(rng, kernel, "float32")) + 0.5} if weights == "array" else {}
    w = planned(
        "combine",
        {"size": size, **options, **{k: v for k, v in blend.items() if k not in extra}},
        patches=patches,
        **extra,
    )
    blend |= extra
    tables = [table.astype(w.inputs[1].dtype) for table in extra.values()]
    if kind == "combine":
        return w, [patches, *tables], oracle.combine(patches, size, **options, **blend)
    wide = x.astype(complex if x.dtype.kind == "c" else float)
    if blend["reduce"] == "mean":
        options["pad_mode"] = "zeros"
        overlap = oracle.combine(np.ones(patches.shape), size, **options, weights=blend["weights"])
        wide = np.divide(wide, overlap, out=np.zeros_like(wide), where=overlap != 0)
    table = oracle.window_weights(blend["weights"], kernel).reshape(1, 1, *kernel, *[1] * rank)
    expected = oracle.extract(wide, kernel, **options) * table.transpose(oracle.permutation(order, rank))
    return w.gradient(0)[0], [x, *tables], expected


def _draw_shifts(rng, kind, rank, dtype):
    size, kernel, window = draw_window(rng, rank, crop=True)
    groups = rng.choice((1, 1, 2, 3))
    shape = (rng.choice((1, 2)), groups * rng.choice((1, 2, 5, 9)), *size)
    shifts = []
    for _ in size:
        start, step = rng.randint(-6, 3), rng.choice((1, 1, 1, 2, -1, -3))
        shifts.append(range(start, start + step * rng.choice((1, 2, 3, 5, 9, 13)[: 8 - 2 * rank + 1]), step))
    a, b = values(rng, shape, dtype), values(rng, shape, dtype)
    if kind == "aggregate":
        weights = values(rng, (shape[0], groups, *map(len, shifts), *size), dtype)
        return (
            planned("aggregate", {"shifts": shifts}, weights=weights, values=a),
            [weights, a],
            oracle.aggregate(weights, a, shifts),
        )
    options = {
        "shifts": shifts,
        "groups": groups,
        "metric": rng.choice(("dot", "dot", "l1")),
        "normalize": rng.random() < 0.5,
    }
    options |= {"fill": rng.choice((None, None, -math.inf, 2.5))} | rng.choice(({}, {"kernel_size": kernel, **window}))
    w = planned("cost_volume", options, a=a, b=b)
    if kind == "cost_volume":
        return w, [a, b], oracle.cost_volume(a, b, **options)
    index, dy = rng.randrange(2), values(rng, w.output.shape, dtype)
    gradient, operands = w.gradient(index)
    return gradient, [(dy, a, b)[i] for i in operands], oracle.cost_volume_grad(dy, a, b, **options)[index]


def draw_schedule(seed, workload, target):
    """A kernel for `workload`, exact or size-generic, with default, sampled or plain decisions."""
    rng = random.Random(-seed)
    generic = workload.family._replace(channels=workload.channels) if seed % 2 else workload.generic
    kernel, kind = generic if rng.random() < 0.3 else workload._replace(batch=None), rng.random()
    if kernel == generic and rng.random() < 0.5:  # export may free only some axes
        kernel = kernel._replace(axes=tuple(map(rng.choice, zip(generic.axes, workload.axes))))
    if kind < 0.45:
        return kernel, None if kind < 0.08 else {}
    space = schedules.Space(new_schedule(kernel, seed + 1), kernel, target, {}, sample=True)
    schedules.apply(space)
    return kernel, space.decisions


def guarded(array, at_end):
    """A copy of `array` that touches an unreadable page, at its end or at its start."""
    inner = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def poisoned(buffer):
    """NaN in every float type."""
    return np.full(buffer.nbytes, 0xFF, np.uint8).view(numpy_type(buffer.dtype)).reshape(buffer.shape)


def run_on_cpu(case, kernel, target, decisions, folder, threads=0):
    from tvmpatch.runtime.library import Library

    with mock.patch("tvmpatch.compiler.simd.streaming.MIB", 0):  # so that a small result is streamed too
        function = Library(compiler.build(kernel, target, decisions, folder)).function()
    for at_end in (True, False):
        buffers = [guarded(x, at_end) for x in (*case.inputs, poisoned(case.workload.output))]
        function(*(x.ctypes.data for x in buffers), *case.workload.free_sizes(kernel), threads)
        case.check(buffers[-1])
