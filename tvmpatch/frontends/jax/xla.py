"""XLA's custom call into a kernel. A program names the kernel by a digest, as it may outlive this process."""

import ctypes
import functools
import hashlib
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core import targets
from ...core.op import Op
from ...runtime import cache, jit, shelter, toolchain
from ...runtime.library import Library

SOURCES = Path(__file__).with_name("handler.c"), Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


def call(*inputs: Any, op: Op) -> list[Any]:
    if 0 in op.output.shape:
        return [jnp.zeros(buffer.shape, buffer.dtype) for buffer in op.results]
    kernel = jit.kernel_for(op, targets.host())
    digest = int(hashlib.sha256(kernel.key.encode()).hexdigest()[:15], 16)
    _handler().function("tvmpatch_add_kernel")(digest, vars(jit.loaded(kernel, None))["address"])
    for observer in jit.observers:
        observer(op)
    results = [jax.ShapeDtypeStruct(buffer.shape, jnp.dtype(buffer.dtype)) for buffer in op.results]
    return [*jax.ffi.ffi_call("tvmpatch", results)(*inputs, words=np.array([digest, *op.scalars(kernel)], np.int64))]


@functools.cache
def _handler() -> Library:
    def build(folder: Path) -> Path:
        source, _ = (Path(shutil.copy(each, folder)) for each in SOURCES)
        toolchain.link([source], targets.host(), folder / "handler.so")
        return folder / "handler.so"

    library = shelter.sheltered(cache.fetch, "".join(each.read_text() for each in SOURCES), build)
    address = vars(library.function("tvmpatch_xla"))["address"]
    jax.ffi.register_ffi_target("tvmpatch", jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
    return library
