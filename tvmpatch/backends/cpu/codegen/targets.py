"""Reading a CPU's target from TVM's options, with LLVM's knowledge of each processor."""

import platform
from typing import Any

import tvm
from tvm.target import codegen

from tvmpatch.core.targets import Target

from .. import processors

BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}  # Each architecture's `mcpu` is this, unless one is given.


def target_from(options: dict[str, Any]) -> Target:
    options.setdefault("mtriple", f"{platform.machine()}-linux-gnu")
    machine = options["mtriple"].split("-")[0]
    options.setdefault("mcpu", BASELINES[machine])
    described = tvm.target.Target(options)
    if options["mcpu"] not in codegen.llvm_get_cpu_archlist(described):
        raise ValueError(f"LLVM knows no mcpu {options['mcpu']!r}")
    is_arm = machine == "aarch64"
    known = processors.ARM_FEATURES if is_arm else processors.X86_FEATURES
    features = tuple(feature for feature in known if codegen.target_has_features(feature, described))
    return processors.aarch64(features, **options) if is_arm else processors.x86(features, **options)
