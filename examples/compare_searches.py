"""Compare the tuner's search with random sampling at equal trials. The winners are timed again, all in one race."""

import statistics
import tempfile
from pathlib import Path

from tvmpatch import compiler
from tvmpatch.backends.cpu import processors
from tvmpatch.bench import suites
from tvmpatch.tuning import candidates
from tvmpatch.tuning.tuner import Tuner
from tvmpatch.workloads import entries

TRIALS = 24
SEEDS = range(5)
HOST = processors.host()
NAMES = "resnet-14-b1", "volo-fold", "pwc-level4", "liteflownet-l4_0"


def winners(listed, seed, guided, folder):
    tuner = Tuner(listed, HOST, folder / f"logs-{seed}-{guided}", seed=seed, guided=guided)
    tuner.run(TRIALS * len(listed))
    return [
        min((trial for trial in task.measured if trial.ratio), key=lambda trial: trial.ratio) for task in tuner.tasks
    ]


if __name__ == "__main__":
    known = [*suites.shipped()["model layers"], *entries.read(Path(suites.__file__).with_name("gradients.json"))]
    listed = [entry for entry in known if entry.name in NAMES]
    gains = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        found = [winners(listed, seed, guided, folder) for seed in SEEDS for guided in (True, False)]
        for entry, *best in zip(listed, *found):
            field = [compiler.decide(entry.kernel, HOST, {}), *(trial.decisions for trial in best)]
            built = [
                candidates.build(entry, HOST, each, folder / f"{entry.name}-{i}", False) for i, each in enumerate(field)
            ]
            default, *times = candidates.measure(entry, HOST, built, 41)
            model, sampling = (default / statistics.geometric_mean(times[i::2]) for i in (0, 1))
            gains.append(model / sampling)
            print(f"{entry.name}: over the default, the search {model:.3f}x and random sampling {sampling:.3f}x")
    print(f"The search over random sampling, in geometric mean: {statistics.geometric_mean(gains):.3f}x")
