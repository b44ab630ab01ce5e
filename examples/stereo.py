"""Depth from a real stereo pair: tune a block-matching kernel, load it, and check it against the ground truth.

The pair is the Middlebury 2014 motorcycle (Scharstein and others), which scikit-image ships.
"""

import argparse
import subprocess
import sys
import timeit

import numpy as np
from matplotlib.figure import Figure
from skimage import color, data

import tvmpatch

WINDOW, DISPARITIES = 11, 64


def costs_with_tvmpatch(left, right):
    shifts = [range(1), range(0, -DISPARITIES, -1)]  # a point lies further left in the right image
    return tvmpatch.cost_volume(
        left[None, None], right[None, None], shifts, kernel_size=WINDOW, padding="same", metric="l1"
    )[0, 0, 0]


def costs_with_numpy(left, right):
    """The same sums, the fast way: running sums along each axis in turn."""
    half, width = WINDOW // 2, left.shape[1] + WINDOW
    left = np.pad(left, (half + 1, half))
    right = np.pad(right, [(half + 1, half), (half + 1 + DISPARITIES, half)])
    costs = []
    for disparity in range(DISPARITIES):
        start = DISPARITIES - disparity
        down = abs(left - right[:, start : start + width]).cumsum(0)
        across = (down[WINDOW:] - down[:-WINDOW]).cumsum(1)
        costs.append(across[:, WINDOW:] - across[:, :-WINDOW])
    return np.stack(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=16, help="0 skips tuning")
    parser.add_argument("--output", default="disparity.png")
    options = parser.parse_args()
    *pair, truth = data.stereo_motorcycle()
    left, right = (np.round(255 * color.rgb2gray(image)).astype(np.float32) for image in pair)

    if options.trials:
        workload = [
            "cost_volume",
            "--shape",
            "1,1,{},{}".format(*left.shape),
            f"shifts=[[0,1,1],[0,{-DISPARITIES},-1]]",
        ]
        workload += [f"kernel_size={WINDOW}", "padding=same", "metric=l1"]
        subprocess.run([sys.executable, "-m", "tvmpatch", "tune", *workload, f"--trials={options.trials}"], check=True)

    costs = costs_with_tvmpatch(left, right)
    np.testing.assert_array_equal(costs, costs_with_numpy(left, right))
    disparity = costs.argmin(0)
    known = np.isfinite(truth)
    errors = abs(disparity - truth)[known]
    print(
        f"Median error {np.median(errors):.2f} px; {np.mean(errors < 2):.0%} of the pixels are within 2 px of the truth"
    )
    ours, theirs = (
        min(timeit.repeat(lambda f=f: f(left, right), number=1, repeat=5))
        for f in (costs_with_tvmpatch, costs_with_numpy)
    )
    print(f"Cost volume: tvmpatch {1000 * ours:.1f} ms, NumPy {1000 * theirs:.1f} ms ({theirs / ours:.1f}x)")

    figure = Figure((13, 3.2), layout="constrained")
    pictures = {"left image": pair[0], "tvmpatch": disparity, "ground truth": np.where(known, truth, np.nan)}
    for axes, (title, picture) in zip(figure.subplots(1, 3), pictures.items()):
        axes.imshow(picture, vmin=0, vmax=DISPARITIES)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
