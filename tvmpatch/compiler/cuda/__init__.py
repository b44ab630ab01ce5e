"""Machine code for a GPU: CUDA source from TVM, compiled by NVRTC, inside the C that launches it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm

from ...core.op import Op
from ...core.targets import Target
from ...runtime import nvrtc
from . import host
from .variants import Variant, variants

PRELUDE, VECTORS = (Path(__file__).with_name(name).read_text() for name in ("prelude.h", "vectors.h"))


def emit(kernel: Op, target: Target, decisions: Mapping[str, Any] | None, stem: Path) -> list[Path]:
    """Write a source file whose entry point is named like `stem`."""
    lowered, compiler = variants(kernel, target, decisions), nvrtc.find(target)
    image = host.Image(compiler.compile(_source(lowered, target), target), target, compiler.major, compiler.minor)
    stem.with_suffix(".c").write_text(host.source(kernel, lowered, image, stem.name))
    return [stem.with_suffix(".c")]


def listing(kernel: Op, target: Target, decisions: Mapping[str, Any] | None) -> str:
    return _source(variants(kernel, target, decisions), target)


def _source(lowered: Sequence[Variant], target: Target) -> str:
    """Where there is a GPU, TVM would go on to compile the source itself, unless this variable is set."""
    launches = [launch for variant in lowered for launch in variant.launches]
    module = tvm.IRModule({launch.name: launch.function for launch in launches})
    variable = "TVM_COMPILE_FORCE_FALLBACK"
    before, os.environ[variable] = os.environ.get(variable), "1"
    try:
        text = tvm.get_global_func("target.build.cuda")(module, tvm.target.Target(target.tvm)).inspect_source("cuda")
    finally:
        os.environ.pop(variable, None) if before is None else os.environ.update({variable: before})
    kernels = text[text.index('extern "C" __global__') :]  # TVM's own prelude needs the toolkit's headers
    for launch in (each for each in launches if each.resident > 1):
        bounds = f"__attribute__((launch_bounds({launch.threads}, {launch.resident})))"
        kernels = kernels.replace(f"__launch_bounds__({launch.threads}) {launch.name}(", f"{bounds} {launch.name}(")
    return PRELUDE + VECTORS + kernels
