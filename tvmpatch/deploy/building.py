"""Linking compiled kernels into a bundle: its libraries, its C header, its CMake package and its manifest.

This runs in a compiler's process, as it needs TVM's headers.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_ffi import libinfo

from ..backends import backend_of
from ..core.targets import Target
from ..runtime import cache
from ..workloads.entries import Entry
from . import dispatch, interface
from .bundle import FORMAT, MANIFEST, Choices, digest, kernels_checksum

SERVED = "HIDDEN const char tvmpatch_served = 1;\n"


def build(
    listed: Sequence[Entry],
    choices: Sequence[Choices],
    targets: Sequence[Target],
    kernels: Sequence[Path],
    folder: Path,
    prefix: str,
    served: bool,
) -> list[Path]:
    """Make the bundle's files in `folder`, and list them with the manifest last.

    A `served` bundle is for an RPC server: see backends/cpu/launcher.c.
    """
    backend = backend_of(targets[0])
    functions = [interface.Function(entry, prefix, backend) for entry in listed]
    header = folder / f"{prefix}.h"
    header.write_text(interface.header(prefix, functions))
    cmake = folder / f"{prefix}Config.cmake"
    cmake.write_text(interface.cmake(prefix, backend))
    _write_sources(functions, targets, folder, prefix, served)
    files = [*_link(functions, targets[0], kernels, folder, prefix), header, cmake]

    manifest = {
        "format": FORMAT,
        "prefix": prefix,
        "machine": targets[0].machine,
        "targets": [{"name": each.name, "features": each.features, "tvm": each.tvm} for each in targets],
        "versions": cache.versions() | {"compiler": backend.compiler_version(targets[0])},
        "files": {file.name: digest(file) for file in files},
        "kernels": {function.entry.name: _signature(function, each) for function, each in zip(functions, choices)},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": kernels_checksum(manifest)}, indent=1) + "\n")
    return [*files, folder / MANIFEST]


def _write_sources(
    functions: Sequence[interface.Function], targets: Sequence[Target], folder: Path, prefix: str, served: bool
) -> None:
    """The C between the bundle's two interfaces, its own and TVM's packed one, and its kernels."""
    (folder / "dispatch.c").write_text(dispatch.source(prefix, functions, targets))
    (folder / "packed_dispatch.c").write_text(dispatch.packed_source(functions) + (SERVED if served else ""))
    for file in Path(__file__).parent.glob("*.[ch]"):
        shutil.copyfile(file, folder / file.name)
    for include in (libinfo.find_dlpack_include_path(), libinfo.find_include_path()):
        shutil.copytree(include, folder, dirs_exist_ok=True)


def _link(
    functions: Sequence[interface.Function], target: Target, kernels: Sequence[Path], folder: Path, prefix: str
) -> list[Path]:
    """The shared library, and a static one if the backend allows it. Only the shared one has TVM's interface."""
    backend = backend_of(target)
    toolchain = backend.toolchain(target)
    public = interface.symbols(prefix, functions)
    packed = [f"__tvm_ffi_{interface.identifier(function.entry.name)}" for function in functions]
    (folder / "exports.map").write_text(f"{{ global: {'; '.join([*public, *packed])}; local: *; }};")

    objects = toolchain.compile_all([folder / "dispatch.c", folder / "bundle.c", *kernels])
    shared = folder / f"lib{prefix}.so"
    flags = ["--version-script=exports.map", f"-soname={shared.name}"]
    toolchain.link([*objects, folder / "packed_dispatch.c", folder / "packed.c"], shared, flags)
    if backend.static_link_libraries is None:
        return [shared]
    static = folder / f"lib{prefix}.a"
    toolchain.archive(objects, static, public)
    return [shared, static]


def _signature(function: interface.Function, decisions: Choices) -> dict[str, Any]:
    """A kernel's entry in the manifest."""
    described = [{"name": k, "dtype": function.arrays[k].dtype, "shape": v} for k, v in function.shapes().items()]
    call = {"op": function.entry.fields["op"], "symbol": function.symbol, "free": function.entry.free}
    inputs = described[: len(function.entry.inputs)]
    results = described[len(function.entry.inputs) :]
    return call | {"inputs": inputs, "output": results if len(results) > 1 else results[0], "decisions": decisions}
