"""The algorithms: different definitions of one operator's results. `Op.algorithms` gives those that a call has."""

from enum import StrEnum


class Algorithm(StrEnum):
    """Tuning records store the values, so those never change."""

    # Every operator has this one, its plain definition. A moving window's stages have the queries side by side.
    DIRECT = "direct"

    # `combine` sums over the windows that meet a block of pixels, and so reads neighbouring taps of each.
    BY_WINDOW = "by_window"
    # `combine` first transposes the patches into a plane for each tap.
    TAP_PLANES = "turned"
    # With padding that repeats the image, `combine` sums into a padded image and then folds its border in.
    PAD_THEN_FOLD = "bordered"
    # With such padding, `combine` has a second sum for the terms that lie in it. That needs no padded image.
    SPLIT_BORDER = "rim"

    # `cost_volume` and `aggregate` sum their windows along one axis after another.
    SEPARABLE = "separable"
    # They multiply a run of pixels by all those in its reach, and keep a band of the products.
    BANDS = "bands"

    # A moving window's stages have a pixel's channels side by side.
    CHANNELS_INNER = "rows"
    # As DIRECT, but a point's two pixels along the last axis are read at once.
    PIXEL_PAIRS = "pixel_pairs"
    # As DIRECT and CHANNELS_INNER, but pixels are numbered along one axis, and no sum skips a term.
    FLAT = "flat"
    FLAT_CHANNELS_INNER = "flat_rows"
    # A lookup multiplies a tile of queries by the box of pixels that holds all their windows.
    BOX_PRODUCTS = "boxes"
    # Attention multiplies a tile of queries by the box of all their keys, and a tile of keys by that of their queries.
    WALKS = "walks"
