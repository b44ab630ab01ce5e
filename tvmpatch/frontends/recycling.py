"""Memory for large results. Fresh pages cost several times as much as filling them, so freed ones are reused.

Nothing runs when a result is freed, since Python would swallow a Ctrl-C that fell there. Instead the latest results'
blocks are remembered, and the next call looks for one whose result is gone.
"""

import abc
import os
from collections.abc import Callable
from typing import Self

LIMIT = int(os.environ.get("TVMPATCH_RECYCLE_MB", 256)) * 2**20  # The remembered blocks take at most so many bytes.

# The oldest is first. Several threads may be here, so each change is one atomic step.
_blocks: dict["Block", bool] = {}


class Block(abc.ABC):
    """Memory that has held a result, and may hold another once that is freed."""

    nbytes: int

    @abc.abstractmethod
    def serves(self, nbytes: int) -> bool:
        """Whether it suits such a result, and nothing uses it."""

    @classmethod
    def forget(cls, unfit: Callable[[Self], bool]) -> None:
        for block in _blocks.copy():
            if type(block) is cls and unfit(block):
                _blocks.pop(block, False)

    @classmethod
    def claim(cls, nbytes: int) -> Self | None:
        """Take a free block, or make room for a new one and give None. Another thread may take it between the two
        looks."""
        for block in reversed(_blocks.copy()):
            if type(block) is cls and block.serves(nbytes) and _blocks.pop(block, False) and block.serves(nbytes):
                return block
        room = LIMIT - nbytes if nbytes <= LIMIT else LIMIT
        for block in reversed(_blocks.copy()):
            room = room - block.nbytes
            if room < 0:
                _blocks.pop(block, False)
        return None

    def remember(self) -> None:
        """Remember the block, once a result uses it."""
        if self.nbytes <= LIMIT:
            _blocks[self] = True
