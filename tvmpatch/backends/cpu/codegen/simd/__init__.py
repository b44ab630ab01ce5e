"""Lowering of `vectorize` for the CPU.

TVM's own pass turns a loop scalar once it holds a bounds test, a ragged end or an accumulator, and loads strided
lanes one by one; a window operator is made of little else. This pass takes the loop's body as the program of one
lane, as a GPU would: tests become masks, strided reads become dense loads and a shuffle, and local buffers get a copy
per lane.
"""

from .loops import vectorize

__all__ = ["vectorize"]
