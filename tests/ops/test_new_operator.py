"""A new operator, defined here and nowhere else, gets everything that the package's own have.

`resample` reads a signal at positions that data gives, and counts how often each element was read.
"""

import ctypes
import json

import numpy as np
import pytest

import tvmpatch
from tvmpatch.api import checks
from tvmpatch.api.function import public
from tvmpatch.backends.cpu import processors
from tvmpatch.core.formula import refuse
from tvmpatch.core.geometry import Dim
from tvmpatch.core.op import Buffer, Gradient, Op
from tvmpatch.core.plan import Plan, Spec
from tvmpatch.ops.parts.lazy_tvm import tirx
from tvmpatch.ops.parts.stages import placeholder, scattered, stage, summed, when, within


class _Positions(Op):
    sizes = "batch", "channels", "length", "points"

    channels: Dim
    length: Dim
    points: Dim
    gain: str = "1"

    @property
    def signal(self):
        return Buffer("signal", self.dtype, {"n": self.batch, "c": self.channels, "x": self.length})

    @property
    def picked(self):
        return Buffer("picked", self.dtype, {"n": self.batch, "c": self.channels, "p": self.points})

    @property
    def positions(self):
        return Buffer("positions", "int64", {"n": self.batch, "p": self.points})

    @property
    def constants(self):
        return {"gain": "float64"}

    def example_input(self, buffer, generator):
        if buffer.name == "positions":
            return generator.integers(-2, self.length + 2, buffer.shape)
        return super().example_input(buffer, generator)


class Resample(_Positions, name="resample"):
    @property
    def inputs(self):
        return [self.signal, self.positions]

    @property
    def results(self):
        return [self.picked, Buffer("counts", "int32", {"n": self.batch, "x": self.length})]

    @property
    def gradients(self):
        return {"signal": Gradient(self.become("deposit"), ("d_picked", "positions"))}

    @property
    def algorithms(self):
        return {"gather": self.define, "search": lambda gain: self.define(gain, search=True)}

    def define(self, gain, search=False):
        signal, positions = map(placeholder, self.inputs)

        def element(index):
            return when([within(positions[index], self.length)], signal[index | {"x": positions[index]}])

        def term(index):
            return when([tirx.EQ(index["x"], positions[index])], signal[index])

        read = (
            summed("read", self.picked.axes, {"x": self.length}, term)
            if search
            else stage("read", self.picked.axes, element)
        )
        picked = stage(
            "picked", self.picked.axes, lambda i: read[i] * tirx.reinterpret("float64", gain).astype(self.dtype)
        )
        one = tirx.const(1, "int32")
        counts = scattered(
            "counts", self.results[1].axes, {"p": self.points}, {"x": positions.__getitem__}, lambda _: one
        )
        return [signal, positions, picked, counts]


class Deposit(_Positions, name="deposit"):
    """The adjoint. Its sums are scratch memory between two passes."""

    @property
    def inputs(self):
        return [self.picked, self.positions]

    @property
    def results(self):
        return [self.signal]

    @property
    def gradients(self):
        return {"picked": Gradient(self.become("resample"), ("d_signal", "positions"))}

    def define(self, gain):
        picked, positions = map(placeholder, self.inputs)
        sums = scattered("sums", self.signal.axes, {"p": self.points}, {"x": positions.__getitem__}, picked.__getitem__)
        signal = stage(
            "signal", self.signal.axes, lambda i: sums[i] * tirx.reinterpret("float64", gain).astype(self.dtype)
        )
        return [picked, positions, signal]


@public("signal", "positions")
def resample(signal: Spec, positions: Spec, gain=1.0):
    checks.axes("signal", signal, 3)
    checks.shaped("positions", positions, (signal.shape[0], points := positions.shape[-1]))
    refuse(signal.shape[2] < 3, "a signal needs three elements", lambda: f", got {signal.shape[2]}")
    op = Resample(signal.dtype, *signal.shape, points, checks.number("gain", gain, "float64"))
    return Plan.of(op, ("signal", "positions"))


rng = np.random.default_rng(0)
SIGNAL, POSITIONS = rng.random((2, 3, 50)), rng.integers(-3, 53, (2, 70))
POSITIONS[0, :2] = 2**40 + 1, -(2**62)
ENTRY = {"name": "mine", "op": "resample", "shape": [2, 3, 50], "dtype": "float64", "gain": 2.5}
ENTRY["inputs"] = {"positions": {"shape": [2, 70], "dtype": "int64"}}


def expected(signal=SIGNAL, positions=POSITIONS, gain=2.5):
    chosen = positions[:, :, None] == np.arange(signal.shape[2])
    return gain * np.einsum("npx,ncx->ncp", chosen, signal), chosen.sum(1, np.int32)


def gradient(d_picked):
    return 2.5 * np.einsum("npx,ncp->ncx", POSITIONS[:, :, None] == np.arange(50), d_picked)


def check(results, *arguments):
    for result, wanted in zip(results, expected(*arguments), strict=True):
        np.testing.assert_allclose(np.asarray(result), wanted, 1e-13, strict=True)


def test_numpy_with_changing_sizes_and_constants(fresh):
    for i in range(8):
        arguments = SIGNAL[..., i:], POSITIONS[:, i:], i / 2
        check(resample(*arguments), *arguments)
    assert len(fresh) == 4
    out = tuple(map(np.empty_like, expected()))
    assert resample(SIGNAL, POSITIONS, 2.5, out=out) is out
    check(out)


def test_it_compiles_in_a_worker_and_is_recorded(fresh, python, root, tmp_path):
    script = """
        import sys
        sys.path.append(sys.argv[1])
        from tests.ops import test_new_operator as mine
        mine.check(mine.resample(mine.SIGNAL, mine.POSITIONS, 2.5))
        assert "tvm" not in sys.modules
    """
    python(script, root, TVMPATCH_RECORD=tmp_path / "calls.json")
    (entry,) = tvmpatch.workloads.entries.read(tmp_path / "calls.json")
    assert entry.kernel == Resample("float64", None, 3, 50, 70, "0")


def test_tensors_and_derivatives():
    import torch

    signal, positions = torch.tensor(SIGNAL, requires_grad=True), torch.tensor(POSITIONS)

    def picked(signal):
        return resample(signal, positions, 2.5)[0]

    check([x.detach() for x in resample(signal, positions, 2.5)])
    for function in (picked, torch.compile(picked, fullgraph=True, backend="aot_eager")):
        np.testing.assert_allclose(
            torch.autograd.grad(function(signal).square().sum(), signal)[0], gradient(2 * expected()[0])
        )
    assert torch.autograd.gradgradcheck(picked, signal, fast_mode=True, check_batched_grad=True)
    torch.testing.assert_close(torch.vmap(picked)(torch.stack([signal, -signal]))[1], -picked(signal))
    np.testing.assert_allclose(
        torch.func.grad(lambda x: picked(x).sum())(signal).detach(), gradient(np.ones((2, 3, 70)))
    )


def test_tuning_tries_both_algorithms(fresh, tmp_path):
    from tvmpatch.tuning.tuner import Tuner

    tuner = Tuner([tvmpatch.workloads.entries.parse(ENTRY)], processors.host(), tmp_path / "logs", seed=0)
    tuner.run(12)
    (task,) = tuner.tasks
    assert all(trial.ratio for trial in task.measured) and task.outcome != "not tried"
    assert {trial.decisions["algorithm"] for trial in task.measured} == {"gather", "search"}
    check(resample(SIGNAL, POSITIONS, 2.5))


def test_export_with_the_planners_checks(tmp_path):
    free = ENTRY | {"shape": [None, 3, None], "inputs": {"positions": {"shape": ["dim0", None], "dtype": "int64"}}}
    folder = tvmpatch.export([free, free | {"name": "back", "grad": 0}], tmp_path / "new", "cpu")
    kernels = tvmpatch.load(folder)
    check(kernels["mine"](SIGNAL, POSITIONS))
    d_picked = rng.random((2, 3, 70))
    np.testing.assert_allclose(kernels["back"](d_picked, POSITIONS, size=[50]), gradient(d_picked))
    library, shape = ctypes.CDLL(str(folder / "libtvmpatch_new.so")), (ctypes.c_int64 * 2)()
    library.tvmpatch_new_last_error.restype = ctypes.c_char_p
    assert library.tvmpatch_new_mine_result_shape(1, *map(ctypes.c_int64, (7, 3, 9)), shape) == 0 and shape[:] == [7, 3]
    assert library.tvmpatch_new_mine_result_shape(1, *map(ctypes.c_int64, (7, 2, 9)), shape) == 1
    assert library.tvmpatch_new_last_error() == b"mine: a signal needs three elements"
    assert len(json.loads((folder / "manifest.json").read_text())["kernels"]["mine"]["output"]) == 2


@pytest.mark.parametrize("decisions", [None, {}, {"algorithm": "search", "threads": 64}])
def test_cuda(decisions, tmp_path, needs):
    from tests.support import emulator
    from tvmpatch import compiler

    needs("g++")
    forward, d_picked = tvmpatch.workloads.entries.parse(ENTRY).op, rng.random((2, 3, 70))

    def emulated(op, *inputs):
        assert compiler.build(op.generic, emulator.TARGET, decisions, tmp_path).exists()
        program = emulator.build(op.generic, decisions, tmp_path)
        return emulator.run(program, op, op.generic, inputs, reverse=True)

    check(emulated(forward, SIGNAL, POSITIONS))
    np.testing.assert_allclose(emulated(forward.gradients["signal"].op, d_picked, POSITIONS), gradient(d_picked))
