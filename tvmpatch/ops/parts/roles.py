"""What a stage is for. A definition gives its stages roles, and a schedule finds them by those."""

from enum import StrEnum, auto


class Role(StrEnum):
    SUMS = auto()  # This is the reduction that gives a result.
    HIGH_SUMS = auto()  # An exact mean of 64-bit integers sums their upper halves here.
    PADDED = auto()  # This is an input with its padding.
    SHIFTED = auto()  # This is the input that a correlation shifts, padded for all the shifts.

    # A weighted mean of patches has these.
    TAPER = auto()  # It holds the Hann or Gaussian weights along one axis.
    OVERLAP = auto()  # It sums the weights that meet at each pixel.
    RAW_OVERLAP = auto()  # It sums a caller's weights before they are scaled.
    WEIGHT_SCALE = auto()  # It holds the factor that brings that sum near 1.

    # A correlation with windows has these.
    SPREAD_WEIGHTS = auto()  # It holds `aggregate`'s weight for each shift at each pixel.
    WINDOW_TERMS = auto()  # It holds what separable windows add up.
    BLOCK_SUMS = auto()  # It holds the sums of runs of taps `along` one axis, which long windows share.
    WINDOW_SUMS = auto()  # It holds the windows' sums `along` one axis.
    WINDOW_REDUCTION = auto()  # This is the reduction `of` one of those two.

    # A moving window has these.
    CHANNELS_LAST_COPY = auto()  # It is a copy `of` an input, with the channels moved last.
    PLAIN_COPY = auto()  # It only copies some numbers for each query.
    POSITION = auto()  # It holds where each point lies along one axis, in pixels.
    CORNER = auto()  # It holds the whole part of that.
    SHARES = auto()  # It holds the interpolation's weights for the pixels around a point, or their slopes.
    WEIGHTED_SHARES = auto()  # It holds those weights, times the caller's.
    PIXEL_NUMBERS = auto()  # It holds where those pixels, or those of a box, lie in the flat image.
    PIXEL_PAIRS = auto()  # It holds those pixels, two neighbours at a time.
    DOTS = auto()  # It holds the dot products of a query's channels with each tap's.
    PARTIAL_SUMS = auto()  # It holds a vector of partial sums `of` those dot products.
    COLUMNS = auto()  # It holds a convolution's gathered columns.
    BOX_POSITIONS = auto()  # It holds where the pixels of a box lie along one axis.

    # A walk has these too.
    ROW_COPY = auto()  # It holds the channels of a tile's rows.
    COLUMN_COPY = auto()  # It holds the channels of a box's columns, or a number of each.
    CHUNK_TEST = auto()  # It says whether a row may see any column of a chunk.
    PEAK = auto()  # It holds each row's greatest score.
    SEEN_TOTAL = auto()  # It sums a number over the columns that each row sees.
    BIAS_TABLE = auto()  # It holds the bias, spread out for a tile's rows.
    BIAS_GRADIENTS = auto()  # It adds up the scores' gradients in such tables.
    BIAS_SUMS = auto()  # It collects the bias's gradient from those.
    PLANE = auto()  # It adds up one head's gradient for the keys or the values.
    PLANE_COPY = auto()  # It is a result that copies such a plane.
