"""Large tensors on recycled memory. It is PyTorch's own storage, which a program may resize, free or share."""

import math
import sys
from typing import Any

import torch

from ...core.plan import Shape
from .. import pages
from ..libraries import Array
from ..recycling import Block
from . import private


class _Storage(Block):
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.storage = torch.UntypedStorage(nbytes, device="cpu")
        self._held_once = object()  # Counts of references differ between Pythons, so they are compared with this one's.
        pages.ask_for_huge(self.storage.data_ptr(), nbytes)

    def is_spoilt(self) -> bool:
        """Whether a program has made it unfit for any later result."""
        return self.storage.nbytes() != self.nbytes or not self.storage.resizable() or self.storage.is_shared()

    def serves(self, nbytes: int) -> bool:
        """A smaller result may not use it, as `torch.save` writes all of a storage. A program may hold a storage with
        no tensor."""
        return (
            nbytes == self.nbytes
            and private.storage_users(self.storage) == 1
            and sys.getrefcount(self.storage) == sys.getrefcount(self._held_once)
            and not self.is_spoilt()
        )


def recycled(shape: Shape, strides: Shape, dtype: Any) -> Array:
    """A new tensor on a recycled storage. With no strides, it is contiguous."""
    nbytes = math.prod(shape) * dtype.itemsize
    _Storage.forget(_Storage.is_spoilt)  # One may have grown, or hold shared memory.
    block = _Storage.claim(nbytes) or _Storage(nbytes)
    result = torch.empty(0, dtype=dtype, device="cpu").set_(block.storage, 0, shape, strides)
    if private.counts_storage_users:  # Otherwise nothing would tell when it is free again.
        block.remember()
    return result
