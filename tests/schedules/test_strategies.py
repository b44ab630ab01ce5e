"""The tables of strategies."""

import functools
import random

import pytest

from tests.support import cases, cases_moving, emulator
from tvmpatch import compiler
from tvmpatch.backends import HOST, backend_of
from tvmpatch.backends.cpu import processors
from tvmpatch.bench import draws, suites
from tvmpatch.ops.algorithms import Algorithm
from tvmpatch.schedules import Space, apply
from tvmpatch.schedules.strategy import Schedules, Strategy
from tvmpatch.workloads import entries

# isort: split
from tvm import s_tir

TARGETS = [processors.X86_LEVELS[0], emulator.TARGET]


@functools.cache
def kernels():
    """Calls of every kind, with their gradients."""
    calls = [entry.op for listed in suites.shipped().values() for entry in listed]
    calls += [draws.draw(0, number).entry.op for number in range(400)]
    calls += [cases.draw(seed, "extract", style="small").op for seed in range(100)]
    calls += [cases.draw_ragged(seed).op for seed in range(6)] + [cases.draw_blend(0)[0]]
    calls += [cases_moving.draw(seed, kind).op for kind in cases_moving.LAYERS for seed in range(6)]
    calls.append(
        entries.parse(
            {"name": "half", "op": "correlation", "shape": [1, 96, 8, 8], "padding": 1, "dtype": "float16"}
        ).op
    )
    far = {"op": "cost_volume", "shape": [1, 4, 9, 9000], "kernel_size": [1, 2], "stride": [1, 200]}
    calls.append(entries.parse({"name": "far", "shifts": [[0, 1], [0, 2]], **far}).op)
    gradients = [each.op for op in calls for each in (*op.gradients.values(), op.all_gradients) if each]
    return [*dict.fromkeys(op.exact for op in calls + gradients)]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_every_strategy_is_some_calls_default(target):
    """Otherwise one above it in its table hides it."""
    schedules = backend_of(target).codegen.SCHEDULES
    picked = {schedules.pick(Space(kernel, target, {})) for kernel in kernels()}
    listed = {strategy.schedule for table in schedules.tables.values() for strategy in table}
    assert {each.__name__ for each in listed - {strategy.schedule for strategy in picked}} == set()


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_drawn_decisions_pick_the_same_strategy_again(target):
    schedules = backend_of(target).codegen.SCHEDULES
    for seed, kernel in enumerate(kernels()):
        drawn = Space(kernel, target, {}, random.Random(seed))
        assert schedules.pick(drawn) == schedules.pick(Space(kernel, target, drawn.decisions))


def test_a_table_picks_by_legality_then_by_what_pays_then_by_decisions():
    kernel = entries.parse(
        {"name": "k", "op": "cost_volume", "shape": [1, 2, 9], "shifts": [0, 2], "kernel_size": 3}
    ).kernel
    never = lambda space: False  # noqa: E731
    table = [
        Strategy("illegal", is_legal=never),
        Strategy("for another operator", algorithm=Algorithm.BOX_PRODUCTS),
        Strategy("separable", algorithm=Algorithm.SEPARABLE, pays=never),
        Strategy("optional", pays=never, switch="option"),
        Strategy("direct"),
    ]
    schedules = Schedules({type(kernel): table}, Strategy("general"), Strategy("plain"))
    wanted = {"direct": {}, "optional": {"option": 1}, "separable": {"algorithm": "separable"}}
    for name, decisions in wanted.items():
        assert schedules.pick(Space(kernel, HOST.target, decisions)).schedule == name
    assert schedules._replace(tables={}).pick(Space(kernel, HOST.target, {})).schedule == "general"


@pytest.mark.parametrize(
    "share", [lambda space, loop: space.sch.bind(loop, "threadIdx.x"), lambda space, loop: space.force_parallel([loop])]
)
def test_a_sum_that_threads_share_is_refused(share):
    kernel = entries.parse({"name": "k", "op": "cost_volume", "shape": [1, 8, 9], "shifts": [0, 2]}).kernel
    racing = Strategy(lambda space: share(space, space.loops("sums")["c"]))

    def define(algorithm, margins):
        return s_tir.Schedule(compiler.define(kernel, algorithm, margins), enable_check=False)

    with pytest.raises(ValueError, match="'sums' sums over the loop c"):
        apply(Space(kernel, HOST.target, {}), Schedules({}, racing, racing), define)
