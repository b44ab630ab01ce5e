"""CUDA schedules. Their parallel loops become the grid: see `tvmpatch.compiler.cuda.grid`."""

from .. import margins
from ..queries import MOVING, PAIRS, SAMPLES
from ..space import Rule
from . import boxes, products
from .aggregate import aggregate
from .blend import blend
from .combine import combine
from .cost_volume import cost_volume
from .extract import extract
from .general import general, plain
from .moving import is_left_over, moving
from .points import by_points, suits_points
from .rows import by_rows, suits_rows

# By operator and algorithm.
RULES = {
    ("extract", "direct"): Rule(extract, margins.of_extract),
    ("cut", "direct"): Rule(extract, margins.of_extract),
    ("combine", "direct"): Rule(combine, margins.of_combine),
    ("combine", "rim"): Rule(combine, margins.of_combine),
    ("ragged_combine", "direct"): Rule(combine, margins.none),
    ("blend", "direct"): Rule(blend, margins.none),
    ("cost_volume", "direct"): Rule(cost_volume, margins.of_chunks),
    ("cost_volume", "separable"): Rule(boxes.separable, margins.of_separable, boxes.applies),
    ("aggregate", "direct"): Rule(aggregate, margins.of_spreading),
    ("aggregate", "separable"): Rule(aggregate, margins.of_spreading, boxes.applies),
    **{(name, "boxes"): Rule(products.by_boxes, margins.none) for name in ("lookup", "pyramid_lookup")},
    **{(name, "flat_rows"): Rule(by_rows, margins.none, suits_rows) for name in MOVING if name not in PAIRS},
    **{(name, "flat"): Rule(by_rows, margins.none) for name in PAIRS},
    **{(name, "flat"): Rule(by_points, margins.none, suits_points) for name in SAMPLES},
    **{(name, "direct"): Rule(moving, margins.none, is_left_over) for name in MOVING if name not in PAIRS},
}
GENERAL, PLAIN = Rule(general, margins.none), Rule(plain, margins.none)
