"""The CPU's strategies, in a table for each operator. `schedules.strategy` says how a table picks one.

A task is one iteration of the parallel loops, which a thread runs to its end. A vectorized loop may hold tests, strides
and accumulators: see `tvmpatch.backends.cpu.codegen.simd`.
"""

from tvmpatch import ops
from tvmpatch.ops.algorithms import Algorithm

from .. import correlation, margins
from ..queries import in_both_layouts, scatters
from ..strategy import Schedules, Strategy
from . import (
    aggregate,
    blend,
    combine,
    convolution,
    cost_volume,
    extract,
    general,
    matrix_product,
    moving,
    pad_then_fold,
    ragged,
    scatter,
    separable,
    tap_planes,
    walks,
)
from . import transposed_extract as transposed

EXTRACT = [
    *(
        Strategy(schedule, margins.of_extract, is_legal=is_legal, switch="transpose")
        for schedule, is_legal in [
            (transposed.channels_to_taps, transposed.has_channels_last_and_few_taps),
            (transposed.channels_to_fastest, transposed.has_channels_last),
            (transposed.taps_to_channels, transposed.has_long_taps_for_channels),
            (transposed.windows_to_channels, transposed.has_near_windows_for_channels),
            (transposed.taps_to_windows, transposed.has_far_windows),
            (transposed.windows_to_patches, transposed.has_one_column_windows),
        ]
    ),
    Strategy(extract.in_result_order, margins.of_extract),
]
COMBINE = [
    Strategy(pad_then_fold.pad_then_fold, margins.of_combine, Algorithm.PAD_THEN_FOLD),
    Strategy(tap_planes.tap_planes, margins.of_combine, Algorithm.TAP_PLANES, tap_planes.is_legal),
    Strategy(combine.gather_rows, margins.of_combine, Algorithm.BY_WINDOW, pays=combine.by_window_pays),
    Strategy(combine.gather_rows, margins.of_combine),
]
RAGGED_COMBINE = [
    Strategy(combine.gather_rows, margins.of_combine, Algorithm.BY_WINDOW),
    Strategy(combine.gather_rows, margins.of_combine),
]
COST_VOLUME = [
    Strategy(
        separable.compare_then_sum,
        margins.of_separable_cost_volume,
        Algorithm.SEPARABLE,
        pays=correlation.windows_overlap,
    ),
    Strategy(cost_volume.register_tiles, margins.of_cost_volume),
]
AGGREGATE = [
    Strategy(
        aggregate.register_tiles, margins.of_aggregate, Algorithm.SEPARABLE, pays=correlation.spreading_in_turn_pays
    ),
    Strategy(aggregate.register_tiles, margins.of_aggregate),
]
BY_RESULT = [
    Strategy(scatter.all_gradients, is_legal=scatter.has_several_results),
    Strategy(scatter.by_channels, is_legal=scatters),
    Strategy(moving.query_tiles),
]
MOVING = in_both_layouts(*BY_RESULT)
SAMPLE = [
    *(each._replace(algorithm=Algorithm.CHANNELS_INNER, pays=moving.channels_inner_beats_pairs) for each in BY_RESULT),
    *(each._replace(algorithm=Algorithm.PIXEL_PAIRS) for each in BY_RESULT),
    *BY_RESULT,
]
PAIRS = in_both_layouts(Strategy(scatter.by_queries, is_legal=scatters), Strategy(moving.query_tiles))
ATTENTION = [
    Strategy(walks.box_by_box, algorithm=Algorithm.WALKS, pays=walks.pays, parameters=walks.parameters),
    *MOVING,
]

SCHEDULES = Schedules(
    tables={
        ops.Extract: EXTRACT,
        ops.Cut: EXTRACT,
        ops.Combine: COMBINE,
        ops.Blend: [Strategy(blend.piece_by_piece, margins.of_combine)],
        ops.RaggedExtract: [Strategy(ragged.whole_rows)],
        ops.RaggedCombine: RAGGED_COMBINE,
        ops.CostVolume: COST_VOLUME,
        ops.Aggregate: AGGREGATE,
        ops.Lookup: MOVING,
        ops.PyramidLookup: MOVING,
        ops.Sample: SAMPLE,
        ops.GridSample: SAMPLE,
        ops.FlowSplat: SAMPLE,
        ops.SoftSplat: MOVING,
        ops.DeformableAttention: MOVING,
        ops.DeformableColumns: SAMPLE,
        ops.DeformableConvolution: in_both_layouts(Strategy(convolution.gather_then_multiply)),
        ops.MatrixProduct: [Strategy(matrix_product.panels, parameters=matrix_product.parameters)],
        ops.PairsLookup: PAIRS,
        ops.AddToPairs: PAIRS,
        ops.NeighbourProducts: MOVING,
        ops.Attention: ATTENTION,
        ops.AttentionGradients: ATTENTION,
    },
    general=Strategy(general.general),
    plain=Strategy(general.plain),
)
