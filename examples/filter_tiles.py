"""Filter a large photograph tile by tile. Blending hides the seams, and a halo removes them."""

import numpy as np
from matplotlib.image import imsave
from skimage import data, filters

import tvmpatch


def sharpen(tiles):
    """Like any network, this is wrong near a tile's edge, where it cannot see the neighbours."""
    return 3 * tiles - 2 * filters.gaussian(tiles, (0, 3, 3, 0), mode="nearest")


photo = data.retina().astype(np.float32) / 255
whole = sharpen(photo[None])[0]
ways = {
    "abutting tiles": {"stride": 256},
    "blended tiles": {"stride": 192},
    "a halo as wide as the filter": {"stride": 232, "halo": 12, "pad_mode": "replicate"},
}
for name, options in ways.items():
    result = tvmpatch.map_tiles(sharpen, photo, (256, 256), channels_last=True, **options)
    error = 255 * abs(result - whole).max()
    print(f"Largest error against filtering it whole, with {name}: {error:.2f} grey levels")
assert error < 0.01
imsave("sharpened.png", result.clip(0, 1))
