"""Refine the stereo demo's disparity below a pixel with `lookup`, and warp one view onto the other with `sample`."""

import numpy as np
from skimage import color, data
from stereo import costs_with_tvmpatch

import tvmpatch

WINDOW = 7


def features(image):
    """Each pixel's patch, with no mean and of unit length, so that a dot product is a normalised correlation."""
    patches = tvmpatch.extract(image[None, None], WINDOW, padding="same", pad_mode="reflect")
    patches = patches.reshape(1, -1, *image.shape)
    patches -= patches.mean(1)
    return patches / (np.linalg.norm(patches, axis=1) + 1)


def matches(disparity):
    """Where each left pixel lies in the right view, as (y, x)."""
    y, x = np.indices(disparity.shape, np.float32)
    return np.stack([y, x - disparity])[None]


def refined(disparity, left, right):
    """Move to the top of the parabola through the scores at the match and a pixel to each side."""
    for _ in range(3):
        before, here, after = tvmpatch.lookup(left, right, matches(disparity), [range(1), range(-1, 2)])[0, 0, 0]
        bend = 2 * here - before - after
        disparity = disparity - np.where(bend > 0, (after - before) / (2 * bend.clip(1e-6)), 0).clip(-0.5, 0.5)
    return disparity


def main():
    *pair, truth = data.stereo_motorcycle()
    left, right = (np.round(255 * color.rgb2gray(image)).astype(np.float32) for image in pair)
    whole = costs_with_tvmpatch(left, right).argmin(0).astype(np.float32)
    for name, disparity in {"Before": whole, "After": refined(whole, features(left), features(right))}.items():
        warped = tvmpatch.sample(right[None, None], matches(disparity)[:, None, None], reduce="sum")[0, 0]
        error = np.median(abs(disparity - truth)[np.isfinite(truth)])
        difference = abs(warped - left).mean()
        print(f"{name}: median error {error:.2f} px; the warped view differs by {difference:.2f} grey levels")


if __name__ == "__main__":
    main()
