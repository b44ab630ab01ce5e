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

from ... import jit
from ...backends import CPU, HOST
from ...core.op import Op
from ...runtime import background, cache
from ...runtime.library import Library

SOURCES = Path(__file__).with_name("handler.c"), Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


def call(*inputs: Any, op: Op) -> list[Any]:
    if 0 in op.output.shape:
        return [jnp.zeros(buffer.shape, buffer.dtype) for buffer in op.results]
    launch = jit.prepared(op, HOST)
    digest = int(hashlib.sha256(launch.kernel.key.encode()).hexdigest()[:15], 16)
    _handler().function("tvmpatch_add_kernel")(digest, launch.function.address)
    for observer in jit.observers:
        observer(op)
    results = [jax.ShapeDtypeStruct(buffer.shape, jnp.dtype(buffer.dtype)) for buffer in op.results]
    return list(jax.ffi.ffi_call("tvmpatch", results)(*inputs, words=np.array([digest, *launch.scalars], np.int64)))


@functools.cache
def _handler() -> Library:
    def build(folder: Path) -> Path:
        source, _ = (Path(shutil.copy(each, folder)) for each in SOURCES)
        CPU.toolchain(HOST.target).link([source], folder / "handler.so")
        return folder / "handler.so"

    library = background.run(cache.fetch, "".join(each.read_text() for each in SOURCES), build)
    address = library.function("tvmpatch_xla").address
    jax.ffi.register_ffi_target("tvmpatch", jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
    return library
