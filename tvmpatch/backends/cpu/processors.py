"""The CPUs that kernels are built for, and which of them this machine has."""

import functools
import json
import platform
from pathlib import Path
from typing import Any

from ...core.targets import Target

AVX2 = ("sse4.2", "popcnt", "avx", "avx2", "bmi", "bmi2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# What a bundle checks for before it runs: the extensions that LLVM may use in a kernel.
X86_FEATURES = ("sse3", "ssse3", "sse4.1", *AVX512, "avx512vbmi", "avx512vbmi2", "avx512vnni", "avx512fp16", "gfni")
ARM_FEATURES = {"fullfp16": 10, "dotprod": 20, "sve": 22}  # Each has its bit in AT_HWCAP.


def x86(features: tuple[str, ...], **options: Any) -> Target:
    """The best x86-64 level that `features` reach."""
    name = "x86-64"
    cpu = "x86-64"
    width = 16
    registers = 16
    if set(AVX512) <= set(features):
        name = "x86-64-avx512"
        cpu = "x86-64-v4"
        width = 64
        registers = 32
    elif set(AVX2) <= set(features):
        name = "x86-64-avx2"
        cpu = "x86-64-v3"
        width = 32
        registers = 16
    base = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu}
    prefetch_level = 1 if options.get("mcpu") == "znver5" else 2
    return Target(name, json.dumps(base | options), width, registers, features, prefetch_level)


def aarch64(features: tuple[str, ...] = (), **options: Any) -> Target:
    base = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "generic", "mattr": ["+neon"]}
    return Target("aarch64", json.dumps(base | options), 16, 32, features)


X86_LEVELS = (x86(AVX512), x86(AVX2), x86(()))


@functools.cache
def cpu_info() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def cpu_features() -> set[str]:
    """This machine's extensions, by LLVM's names."""
    renamed = {
        "pni": "sse3",
        "sse4_1": "sse4.1",
        "sse4_2": "sse4.2",
        "bmi1": "bmi",
        "asimdhp": "fullfp16",
        "asimddp": "dotprod",
    }
    return {
        renamed.get(flag, flag.replace("_", ""))
        for flag in cpu_info().get("flags", cpu_info().get("Features", "")).split()
    }


@functools.cache
def host() -> Target:
    """This machine's processor, by its features: a virtual machine may hide some that its model has."""
    if (platform.system(), platform.machine()) == ("Linux", "aarch64"):
        return aarch64()
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise RuntimeError(f"tvmpatch runs on Linux on x86-64 or AArch64, not on {platform.platform()}")
    flags = cpu_features()
    if flags >= {*AVX512, "avx512vbmi"}:  # It shuffles bytes in one instruction.
        best = x86((*AVX512, "avx512vbmi"), mattr=["+avx512vbmi"])
    else:
        best = next(level for level in X86_LEVELS if flags >= set(level.features))
    is_zen_5 = cpu_info().get("vendor_id") == "AuthenticAMD" and int(cpu_info()["cpu family"]) >= 26
    return best._replace(prefetch_level=1) if is_zen_5 else best
