"""Making a bundle's files of its compiled kernels. This needs TVM."""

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
    """The bundle's files, the manifest last. A `served` one is for an RPC server: see backends/cpu/launcher.c."""
    target = targets[0]
    backend = backend_of(target)
    toolchain = backend.toolchain(target)
    functions = [interface.Function(entry, prefix, backend) for entry in listed]
    public = interface.symbols(prefix, functions)
    exported = [*public, *(f"__tvm_ffi_{interface.identifier(entry.name)}" for entry in listed)]
    texts = {
        f"{prefix}.h": interface.header(prefix, functions),
        f"{prefix}Config.cmake": interface.cmake(prefix, backend),
        "dispatch.c": dispatch.source(prefix, functions, targets),
        "packed_dispatch.c": dispatch.packed_source(functions) + (SERVED if served else ""),
        "exports.map": f"{{ global: {'; '.join(exported)}; local: *; }};",
        **{file.name: file.read_text() for file in Path(__file__).parent.glob("*.[ch]")},
    }
    for file, text in texts.items():
        (folder / file).write_text(text)
    for include in (libinfo.find_dlpack_include_path(), libinfo.find_include_path()):
        shutil.copytree(include, folder, dirs_exist_ok=True)

    libraries = [folder / f"lib{prefix}.so"]
    objects = toolchain.compile_all([folder / "dispatch.c", folder / "bundle.c", *kernels])
    flags = ["--version-script=exports.map", f"-soname={libraries[0].name}"]
    toolchain.link([*objects, folder / "packed_dispatch.c", folder / "packed.c"], libraries[0], flags)
    if backend.static_link_libraries is not None:
        libraries.append(folder / f"lib{prefix}.a")
        toolchain.archive(objects, libraries[1], public)
    files = [*libraries, *(folder / file for file in list(texts)[:2])]
    manifest = {
        "format": FORMAT,
        "prefix": prefix,
        "machine": target.machine,
        "targets": [{"name": each.name, "features": each.features, "tvm": each.tvm} for each in targets],
        "versions": cache.versions() | {"compiler": backend.compiler_version(target)},
        "files": {file.name: digest(file) for file in files},
        "kernels": {function.entry.name: _signature(function, each) for function, each in zip(functions, choices)},
    }
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": kernels_checksum(manifest)}, indent=1) + "\n")
    return [*files, folder / MANIFEST]


def _signature(function: interface.Function, decisions: Choices) -> dict[str, Any]:
    described = [{"name": k, "dtype": function.arrays[k].dtype, "shape": v} for k, v in function.shapes().items()]
    call = {"op": function.entry.fields["op"], "symbol": function.symbol, "free": function.entry.free}
    inputs, results = described[: len(function.entry.inputs)], described[len(function.entry.inputs) :]
    return call | {"inputs": inputs, "output": results if len(results) > 1 else results[0], "decisions": decisions}
