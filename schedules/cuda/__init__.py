"""CUDA schedules. Their parallel loops become the grid: see `tvmpatch.compiler.grid`."""

from .aggregate import aggregate
from .blend import blend
from .combine import combine
from .cost_volume import cost_volume
from .extract import extract
from .plain import plain

SCHEDULES = {
    "extract": extract,
    "combine": combine,
    "cost_volume": cost_volume,
    "aggregate": aggregate,
    "blend": blend,
    "plain": plain,
}
