"""Seeded whole calls of `map_tiles`, against a plain loop. Every result starts out poisoned."""

import random
from typing import NamedTuple
from unittest import mock

import h5py
import numpy as np
import torch
import zarr

import tvmpatch
from tests.support import oracle, oracle_tiles
from tests.support.cases import numpy_type
from tests.support.oracle_tiles import OnDisk, Packed
from tvmpatch.frontends import arrays
from tvmpatch.frontends.direct import DirectFrontend

POISON = 99
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3, "uint8": 0}
IMAGES = "array", "view", "tensor", "learned", "on disk", "packed", "zarr", "HDF5"
OUTS = None, None, "array", "view", "tensor", "map", "on disk", "zarr", "HDF5", "itself"


class Axis(NamedTuple):
    size: int
    inner: int
    halo: int
    stride: int
    scale: float

    @classmethod
    def drawn(cls, rng, longest, scales):
        """The size is anything from 1 to past two tiles."""
        scale = rng.choice(scales)
        step = 2 if scale < 1 else 1
        inner, halo = step * rng.randint(1, longest // step), step * rng.choice((0, 0, 1, 2, 5 // step))
        size = rng.choice((rng.randint(1, inner + 2 * halo + 2), rng.randint(inner, 2 * inner + 3)))
        stride = step * rng.randint(-(-inner // step // 3), inner // step)
        return cls(-(-size // step) * step, inner, halo, stride, scale)


def held(kind, x, path):
    """The values of `x` in an array of that kind."""
    if kind in ("tensor", "learned"):
        return arrays.as_tensor(x.copy()).requires_grad_(kind == "learned")
    if kind == "view":
        return x[..., ::-1].repeat(2, -1)[..., ::-2]
    if kind == "map":
        stored = np.memmap(path, x.dtype, "w+", shape=x.shape)
        stored[...] = x
        return stored
    if kind == "zarr":
        zarr.save_array(path, x)
        return zarr.open_array(path, mode="r+")
    if kind == "HDF5":
        return h5py.File(path, "w").create_dataset("x", data=x)
    return {"array": np.asarray, "on disk": OnDisk, "packed": Packed}[kind](x.copy())


def handle(x):
    """Another way to the same array on disk."""
    if isinstance(x, zarr.Array):
        return zarr.open_array(x.store, mode="r+")
    return x.file["x"] if isinstance(x, h5py.Dataset) else OnDisk(x._x)


def resized(tiles, axes):
    """Of `(tiles, C, *size)`, in either library. A pixel's result depends on the far side of its tile."""
    spatial = tuple(range(2, tiles.ndim))
    flipped = tiles.flip(spatial) if torch.is_tensor(tiles) else np.flip(tiles, spatial)
    tiles = (torch if torch.is_tensor(tiles) else np).maximum(tiles, flipped)
    for i, axis in enumerate(axes):
        length = axis.inner + 2 * axis.halo
        tiles = tiles[:, :, *[slice(None)] * i, [int(n / axis.scale) for n in range(int(length * axis.scale))]]
    return tiles


def check(seed, folder):
    rng, generator = random.Random(f"tiles {seed}"), np.random.default_rng(seed)
    rank, dtype = rng.choice((1, 2, 2, 2, 3)), rng.choice(["float32", "float16", "bfloat16", *TOLERANCES])
    usable = [kind for kind in (*IMAGES, *OUTS) if dtype != "bfloat16" or kind not in ("zarr", "HDF5")]
    image_kind, out_kind = (rng.choice([kind for kind in kinds if kind in usable]) for kinds in (IMAGES, OUTS))
    in_place = out_kind == "itself"
    if in_place and image_kind not in ("zarr", "HDF5"):
        image_kind = "on disk"
    if dtype == "uint8" and image_kind == "learned":
        image_kind = "tensor"
    scales = [1] if in_place or rng.random() < 0.5 else [1, 2, 3, 0.5]
    axes = [Axis.drawn(rng, (24, 10, 5)[rank - 1], scales) for _ in range(rank)]
    size, inner, halo, stride, scale = map(list, zip(*axes))
    kernel, with_halo = [axis.inner + 2 * axis.halo for axis in axes], rng.random() < 0.6

    options = {"halo": halo, "scale": scale, "pad_mode": rng.choice(("zeros", *oracle.NUMPY_MODES))}
    options["pad_value"] = 2 * (options["pad_mode"] == "zeros")
    table = generator.random(inner) * (generator.random(inner) < 0.7)
    options["weights"] = rng.choice(("gaussian", "gaussian", "hann", "constant", table, oracle_tiles.hanning(inner)))
    if rng.random() < 0.4:
        options["mask"] = generator.random(size) < rng.choice((0, 1, 3)) / np.prod(size)
    has_channels, channels_last = rng.random() < 0.85, rng.random() < 0.3
    batched = has_channels and rng.random() < 0.7
    shape = (rng.choice((1, 2)) if batched else 1, rng.choice((1, 3)) if has_channels else 1, *size)
    x = generator.uniform(0, 50 if dtype == "uint8" else 1, shape).astype(numpy_type(dtype))
    reduce = rng.choice((None, None, None, "mean", "pick"))

    def laid_out(whole):
        whole = np.moveaxis(whole, 1, -1) if channels_last else whole
        whole = whole if has_channels else whole.squeeze(-1 if channels_last else 1)
        return whole if batched else whole[0]

    def function(tiles):
        move = torch.movedim if torch.is_tensor(tiles) else np.moveaxis
        results = resized(move(tiles, -1, 1) if channels_last else tiles, axes)
        if not with_halo:
            results = results[..., *(slice(int(a.halo * a.scale), int((a.halo + a.inner) * a.scale)) for a in axes)]
        return move(results, 1, -1) if channels_last else results

    plain = (lambda tiles: resized(tiles, axes), x.astype(float), kernel, stride)
    expected, covered = oracle_tiles.blended(*plain, **options)
    image, poison = held(image_kind, laid_out(x), folder / "x"), np.full(laid_out(expected).shape, POISON, x.dtype)
    out = handle(image) if in_place else out_kind and held(out_kind, poison, folder / "out")
    others = {"batch": rng.choice((1, 2, 4, 50)), "reduce": reduce, "channels_last": channels_last, "out": out}
    with poisoned_memory(), mock.patch("tvmpatch.tiling.canvas.PIECE", rng.choice((8, 2**21))):
        returned = tvmpatch.map_tiles(function, image, kernel, stride, **options, **others)

    described = f"seed {seed}: {dtype} {image_kind} into {out_kind}, {axes}"
    assert out is None or returned is out, described
    assert not isinstance(out, OnDisk) or out.writes.max() <= 1, described
    result = arrays.as_numpy(returned) if torch.is_tensor(returned) else np.asarray(returned[...])
    assert (result.shape, result.dtype) == (poison.shape, x.dtype), described
    result = result.astype(float).reshape(np.moveaxis(expected, 1, -1).shape if channels_last else expected.shape)
    result = np.moveaxis(result, -1, 1) if channels_last else result
    assert np.all(covered | (result == (x if in_place else 0))), described
    if reduce == "pick" or (dtype == "uint8" and reduce is None):
        assert np.all(~covered | oracle_tiles.picks(result, *plain, **options)), described
    else:
        rounding = 0.5001 if dtype == "uint8" else 1e-7 if dtype == "float16" else 0
        np.testing.assert_allclose(result[covered], expected[covered], TOLERANCES[dtype], rounding, err_msg=described)


def poisoned_memory():
    """A new array then holds no zeros, nor an earlier result, by luck."""
    allocate = DirectFrontend.result

    def poisoned(*arguments):
        array = allocate(*arguments)
        if arguments[-1] is None:
            array[...] = POISON
        return array

    return mock.patch.object(DirectFrontend, "result", poisoned)
