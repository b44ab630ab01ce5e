"""CPU schedules. A vectorized loop may hold tests, strides and accumulators: see `tvmpatch.compiler.simd`."""

from .. import margins
from ..queries import MOVING
from ..space import Rule
from . import turned
from .aggregate import aggregate
from .blend import blend
from .bordered import bordered
from .combine import combine
from .convolution import convolution
from .cost_volume import cost_volume
from .extract import extract
from .general import general, plain
from .moving import has_planes, moving
from .ragged import ragged_extract
from .separable import separable

# By operator and algorithm.
RULES = {
    ("extract", "direct"): Rule(extract, margins.of_extract),
    ("cut", "direct"): Rule(extract, margins.of_extract),
    ("combine", "direct"): Rule(combine, margins.of_combine),
    ("combine", "by_window"): Rule(combine, margins.of_combine),
    ("combine", "turned"): Rule(turned.turned, margins.of_combine, turned.applies),
    ("combine", "bordered"): Rule(bordered, margins.of_combine),
    ("ragged_extract", "direct"): Rule(ragged_extract, margins.none),
    ("ragged_combine", "direct"): Rule(combine, margins.of_combine),
    ("ragged_combine", "by_window"): Rule(combine, margins.of_combine),
    ("blend", "direct"): Rule(blend, margins.of_combine),
    ("cost_volume", "direct"): Rule(cost_volume, margins.of_cost_volume),
    ("cost_volume", "separable"): Rule(separable, margins.of_separable),
    ("aggregate", "direct"): Rule(aggregate, margins.of_aggregate),
    ("aggregate", "separable"): Rule(aggregate, margins.of_aggregate),
    **{(name, each): Rule(moving, margins.none) for name in MOVING for each in ("rows", "direct")},
    **{(name, "planes"): Rule(moving, margins.none, has_planes) for name in ("attention", "attention_gradients")},
    **{("deformable_convolution", each): Rule(convolution, margins.none) for each in ("rows", "direct")},
    ("attention_gradients", "rows"): Rule(moving, margins.none),
}
GENERAL, PLAIN = Rule(general, margins.none), Rule(plain, margins.none)
