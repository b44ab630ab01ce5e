"""The workloads that `tvmpatch bench` runs when it is given none."""

import random
from pathlib import Path
from typing import Any

from ..workloads import entries
from ..workloads.entries import Entry


def shipped() -> dict[str, list[Entry]]:
    files = {
        "model layers": "workloads.json",
        "gradients of correlation": "gradients.json",
        "other types, ranks and orders": "variety.json",
        "moving windows": "moving.json",
    }
    return {title: entries.read(Path(__file__).with_name(file)) for title, file in files.items()}


def with_gradients(listed: list[Entry]) -> list[Entry]:
    """Those workloads and their gradients, with each kernel once."""
    found = {entry.kernel: entry for entry in listed}
    for entry in listed:
        for i in range(len(entry.op.gradients)):
            gradient = entries.parse(entry.fields | {"name": f"{entry.name}-grad{i}", "grad": i})
            found.setdefault(gradient.kernel, gradient)
    return list(found.values())


def unseen(seed: int) -> list[Entry]:
    """A dozen shapes of awkward kinds, new for each seed."""
    rng = random.Random(seed)

    def odd(low: int, high: int) -> int:
        return rng.randrange(low | 1, high, 2)

    def same(kernel: int, stride: int = 1) -> dict[str, int]:
        return {"kernel_size": kernel, "stride": stride, "padding": kernel // 2}

    def image() -> list[int]:
        return [rng.randint(1, 8), rng.randint(8, 96), odd(15, 80), odd(15, 80)]

    tiny = [rng.randint(2, 16), rng.randint(128, 512), 7, 7]
    kitti = rng.choice([[375, 1242], [370, 1224], [376, 1241]])
    level, reach = rng.choice([4, 8, 16]), rng.choice([3, 4])
    tiles = {
        "shape": [1, 3, 1080, 1920],
        "kernel_size": 64,
        "stride": rng.choice([48, 56, 64]),
        "padding": "cover",
        "order": "nock",
    }
    flow = {"op": "correlation", "max_displacement": reach, "padding": reach}
    drawn: dict[str, dict[str, Any]] = {
        "odd-unfold": {"op": "unfold", "shape": image(), **same(rng.choice([3, 5]), rng.choice([1, 2]))},
        "odd-fold": {"op": "fold", "shape": image(), **same(rng.choice([3, 5]), rng.choice([1, 2]))},
        "odd-window": {"op": "sliding_window", "shape": image(), **same(3)},
        "odd-nhwc": {
            "op": "extract_image_patches",
            "shape": [4, odd(15, 80), odd(15, 80), odd(3, 40)],
            "ksizes": 3,
            "padding": "SAME",
        },
        "7x7-unfold": {"op": "unfold", "shape": tiny, **same(3)},
        "7x7-fold": {"op": "fold", "shape": tiny, **same(3)},
        "one-channel": {"op": "unfold", "shape": [1, 1, odd(300, 800), odd(300, 800)], **same(rng.choice([3, 5, 7]))},
        "hd-tiles": {"op": "extract", **tiles},
        "hd-tiles-back": {"op": "combine", **tiles},
        "kitti-stem": {"op": "unfold", "shape": [1, 3, *kitti], **same(7, 2)},
        "kitti-flow": {"shape": [1, rng.choice([32, 48, 64]), *(-(-size // level) for size in kitti)], **flow},
        "odd-flow": {"shape": [rng.randint(1, 4), rng.randint(16, 128), odd(7, 50), odd(7, 50)], **flow},
    }
    return entries.parse_all([{"name": name, **fields} for name, fields in drawn.items()], "unseen shapes")
