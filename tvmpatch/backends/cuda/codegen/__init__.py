"""Machine code for a GPU: CUDA source from TVM, compiled by NVRTC, inside the C that launches it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm

from tvmpatch.core.op import Op
from tvmpatch.core.targets import Target
from tvmpatch.schedules.cuda import SCHEDULES

from ...base import Scheduled
from .. import driver, nvrtc
from . import host
from .variants import Variant, variants

__all__ = ["SCHEDULES", "emit", "listing", "target_from"]

PRELUDE, VECTORS, WARPS = (
    Path(__file__).with_name(f"{name}.h").read_text() for name in ("prelude", "vectors", "warps")
)


def target_from(options: dict[str, Any]) -> Target:
    return driver.target_for(options["arch"])


def emit(kernel: Op, target: Target, scheduled: Scheduled, stem: Path) -> list[Path]:
    """Write a source file whose entry point is named like `stem`."""
    lowered = variants(kernel, target, scheduled)
    compiler = nvrtc.find(target)
    image = host.Image(compiler.compile(_source(lowered, target), target), target, compiler.major, compiler.minor)
    stem.with_suffix(".c").write_text(host.source(kernel, lowered, image, stem.name))
    return [stem.with_suffix(".c")]


def listing(kernel: Op, target: Target, scheduled: Scheduled) -> str:
    return _source(variants(kernel, target, scheduled), target)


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
    kernels = text[text.index('extern "C" __global__') :]  # TVM's own prelude needs the toolkit's headers.
    for launch in (each for each in launches if each.resident > 1):
        bounds = f"__attribute__((launch_bounds({launch.threads}, {launch.resident})))"
        kernels = kernels.replace(f"__launch_bounds__({launch.threads}) {launch.name}(", f"{bounds} {launch.name}(")
    return PRELUDE + VECTORS + WARPS + kernels
