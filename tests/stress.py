"""The differential stress run: `python -m tests.stress [--calls N] [--first SEED] [--cuda | --public]`.

Each seed is a random call on a random schedule and instruction set, between guard pages, into a poisoned result,
against the oracle. Every tenth is instead a run of changing sizes, on the kernels that a program would get.
With `--public`, each seed is a whole call of `map_tiles` or of a layer, against a plain reference.
A crash is reported with its seed, and the run goes on.
"""

import argparse
import contextlib
import functools
import os
import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.support import cases, cases_moving, emulator, harness
from tvmpatch import compiler, jit
from tvmpatch.backends.cpu import processors
from tvmpatch.frontends.numpy import NUMPY


def runnable_levels():
    host = processors.host()
    levels = (each for each in processors.X86_LEVELS if each.machine == host.machine)
    return [host, *(each for each in levels if set(each.features) <= set(host.features))]


def check(seed, cuda=False, style=None):
    if seed % 10 == 9 and not cuda:
        return check_changing_sizes(seed, style=style)
    levels = runnable_levels()
    target = emulator.TARGET if cuda else levels[seed % len(levels)]
    if seed % 5 == 3:
        case, rng = cases_moving.draw(seed), random.Random(seed)
        kernel = case.op.generic if rng.random() < 0.3 else case.op.exact
        decisions = harness.draw_decisions(seed, kernel, target, rng.random())
    elif cuda and seed % 20 == 11:
        case = cases.draw_banded(seed)
        kernel = case.op.exact
        decisions = compiler.schedule(kernel, target, {"algorithm": "bands"}, random.Random(seed)).decisions
    elif seed % 20 == 4:
        kernel, case = cases.draw_blend(seed)
        decisions = harness.draw_decisions(seed, kernel, target, random.Random(seed).random())
    else:
        most = {"most": emulator.MOST_TERMS} if cuda else {}
        case = cases.draw_ragged(seed) if seed % 20 in (7, 14) else cases.draw(seed, style=style, **most)
        kernel, decisions = harness.draw_schedule(seed, case.op, target)
    with tempfile.TemporaryDirectory() as folder:
        if cuda:
            with emulator.little_shared_memory() if seed % 15 == 3 else contextlib.nullcontext():
                which = ("small", "fast", "fast", "general")[seed // 3 % 4]
                emulator.check(case, kernel, decisions, Path(folder), which=which)
        else:
            harness.run_on_cpu(case, kernel, target, decisions, Path(folder))


def check_changing_sizes(seed, **choices):
    rng = random.Random(seed)
    changing = rng.choice([(1, 1, 1), (0, 0, 1), (0, 1, 0), (1, 0, 1)])
    jit.forget()
    with mock.patch.object(jit, "EXACT_SIZES", 1):  # more would only repeat what the other seeds do
        for most in (0, 1, 2, 5, 17):
            growth = [rng.randint(most // 2, most) * each for each in changing]
            case = cases.draw(seed, growth=growth, most=400_000, **choices)
            *inputs, out = (harness.guarded(x, most % 2) for x in (*case.inputs, harness.poisoned(case.op.output)))
            NUMPY.run(case.op, inputs, [out])
            case.check(out)
    jit.forget()


def check_public(seed):
    from tests.support import (
        draws_layers,  # only now, as it brings JAX
        draws_tiles,
    )

    if seed % 2:
        return draws_layers.check(seed // 2)
    with tempfile.TemporaryDirectory() as folder:
        draws_tiles.check(seed // 2, Path(folder))


def main():
    from tvm.support.popen_pool import PopenPoolExecutor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cuda", action="store_true", help="run the CUDA kernels, in the emulator")
    parser.add_argument("--public", action="store_true", help="draw whole calls of map_tiles and of the layers")
    options = parser.parse_args()
    cache = tempfile.TemporaryDirectory()
    os.environ.update(
        OMP_WAIT_POLICY="passive", TVMPATCH_CACHE_DIR=cache.name, PYTHONPATH=str(Path(__file__).absolute().parents[1])
    )
    pool, seeds = (
        PopenPoolExecutor(timeout=300, maximum_process_uses=500),
        range(options.first, options.first + options.calls),
    )
    failed = 0
    job = check_public if options.public else functools.partial(check, cuda=options.cuda)
    for seed, future in [(seed, pool.submit(job, seed)) for seed in seeds]:
        if error := future.exception():
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[-600:]}", flush=True)
    pool.shutdown()
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
