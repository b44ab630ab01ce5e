"""CUDA's strategies, in a table for each operator. `schedules.strategy` says how a table picks one.

The outermost parallel loops become the grid, and a block's threads share those further in: see
`tvmpatch.backends.cuda.codegen.grid`.
"""

from tvmpatch import ops
from tvmpatch.ops.algorithms import Algorithm

from .. import correlation, margins
from ..queries import in_both_layouts
from ..strategy import Schedules, Strategy
from . import (
    aggregate,
    bands,
    blend,
    box_products,
    channel_vectors,
    combine,
    cost_volume,
    extract,
    general,
    points,
    query_tiles,
    walks,
    window_sums,
)

EXTRACT = [
    Strategy(
        extract.through_shared,
        margins.of_extract,
        is_legal=extract.has_a_tile,
        pays=extract.staging_pays,
        switch="shared",
    ),
    Strategy(extract.in_result_order, margins.of_extract),
]
GATHERS = [
    Strategy(combine.windows_in_shared, is_legal=combine.can_stage_windows, pays=combine.staging_pays, switch="shared"),
    Strategy(combine.sums_in_shared, is_legal=combine.can_stage_sums, pays=combine.staging_pays, switch="shared"),
    Strategy(combine.in_image_order),
]
COMBINE = [
    strategy._replace(margins=margins.of_combine, algorithm=algorithm)
    for algorithm in (Algorithm.SPLIT_BORDER, Algorithm.DIRECT)
    for strategy in GATHERS
]
BANDS = Strategy(
    bands.costs, margins.no_margins, Algorithm.BANDS, bands.is_legal, bands.pays, parameters=bands.parameters
)
COST_VOLUME = [
    BANDS,
    Strategy(
        window_sums.compare_then_sum,
        margins.of_separable_cost_volume,
        Algorithm.SEPARABLE,
        is_legal=window_sums.comparisons_fit,
        pays=correlation.windows_overlap,
    ),
    Strategy(cost_volume.register_tiles, margins.of_cost_volume_in_chunks, is_legal=cost_volume.a_row_fits),
    Strategy(general.general, margins.of_cost_volume_in_chunks),
]
AGGREGATE = [
    BANDS._replace(schedule=bands.aggregated),
    Strategy(
        aggregate.register_tiles,
        margins.of_aggregate_in_chunks,
        Algorithm.SEPARABLE,
        is_legal=window_sums.weights_fit,
        pays=correlation.spreading_in_turn_pays,
    ),
    Strategy(aggregate.register_tiles, margins.of_aggregate_in_chunks),
]
CHANNEL_VECTORS = Strategy(
    channel_vectors.channel_vectors, algorithm=Algorithm.FLAT_CHANNELS_INNER, is_legal=channel_vectors.is_legal
)
QUERY_TILES = Strategy(query_tiles.query_tiles, is_legal=query_tiles.is_legal)
LOOKUP = [
    Strategy(box_products.costs, algorithm=Algorithm.BOX_PRODUCTS, is_legal=box_products.gives_costs),
    Strategy(box_products.gradient, algorithm=Algorithm.BOX_PRODUCTS),
    CHANNEL_VECTORS,
    QUERY_TILES,
]
THREAD_PER_POINT = Strategy(points.thread_per_point, algorithm=Algorithm.FLAT, is_legal=points.is_legal)
SAMPLE = [CHANNEL_VECTORS, THREAD_PER_POINT, QUERY_TILES]
PAIRS = [Strategy(channel_vectors.channel_vectors, algorithm=Algorithm.FLAT)]
WALKS = Strategy(walks.chunk_by_chunk, algorithm=Algorithm.WALKS, is_legal=walks.is_legal, parameters=walks.parameters)

SCHEDULES = Schedules(
    tables={
        ops.Extract: EXTRACT,
        ops.Cut: EXTRACT,
        ops.Combine: COMBINE,
        ops.Blend: [Strategy(blend.thread_per_pixel)],
        ops.RaggedCombine: [Strategy(combine.in_image_order)],
        ops.CostVolume: COST_VOLUME,
        ops.Aggregate: AGGREGATE,
        ops.Lookup: LOOKUP,
        ops.PyramidLookup: LOOKUP,
        ops.Sample: SAMPLE,
        ops.GridSample: SAMPLE,
        ops.FlowSplat: SAMPLE,
        ops.SoftSplat: [THREAD_PER_POINT],
        ops.DeformableAttention: SAMPLE,
        ops.DeformableColumns: SAMPLE,
        ops.DeformableConvolution: in_both_layouts(Strategy(general.general)),
        ops.PairsLookup: PAIRS,
        ops.AddToPairs: PAIRS,
        ops.NeighbourProducts: [CHANNEL_VECTORS, QUERY_TILES],
        ops.Attention: [WALKS, CHANNEL_VECTORS, QUERY_TILES],
        ops.AttentionGradients: [WALKS],
    },
    general=Strategy(general.general),
    plain=Strategy(general.plain),
)
