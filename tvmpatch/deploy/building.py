"""Making a bundle's files of its compiled kernels. This needs TVM."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_ffi import libinfo

from ..core.targets import Target
from ..runtime import cache, toolchain
from ..workloads.entries import Entry
from . import glue, interface
from .bundle import FORMAT, MANIFEST, digest, kernels_checksum
from .exporter import Choices


def build(
    listed: Sequence[Entry],
    choices: Sequence[Choices],
    targets: Sequence[Target],
    kernels: Sequence[Path],
    folder: Path,
    prefix: str,
    served: bool,
) -> list[Path]:
    """The bundle's files, the manifest last. A `served` one is for an RPC server: see runtime/launcher.c."""
    target = targets[0]
    functions = [interface.Function(entry, prefix, target.is_cuda) for entry in listed]
    public = interface.symbols(prefix, functions)
    exported = [*public, *(f"__tvm_ffi_{interface.identifier(entry.name)}" for entry in listed)]
    texts = {
        f"{prefix}.h": interface.header(prefix, functions),
        f"{prefix}Config.cmake": interface.cmake(prefix, target.is_cuda),
        "glue.c": glue.source(prefix, functions, targets),
        "packed_glue.c": glue.packed_source(functions) + "HIDDEN const char tvmpatch_served = 1;\n" * served,
        "exports.map": f"{{ global: {'; '.join(exported)}; local: *; }};",
        **{file.name: file.read_text() for file in Path(__file__).parent.glob("*.[ch]")},
    }
    for file, text in texts.items():
        (folder / file).write_text(text)
    for include in (libinfo.find_dlpack_include_path(), libinfo.find_include_path()):
        shutil.copytree(include, folder, dirs_exist_ok=True)

    libraries = [folder / f"lib{prefix}.so"]
    objects = toolchain.compile_all([folder / "glue.c", folder / "bundle.c", *kernels], target)
    flags = ["--version-script=exports.map", f"-soname={libraries[0].name}"]
    toolchain.link([*objects, folder / "packed_glue.c", folder / "packed.c"], target, libraries[0], flags)
    if not target.is_cuda:
        libraries.append(folder / f"lib{prefix}.a")
        toolchain.archive(objects, target, libraries[1], public)
    files = [*libraries, *(folder / file for file in list(texts)[:2])]
    manifest = {
        "format": FORMAT,
        "prefix": prefix,
        "machine": target.machine,
        "targets": [{"name": each.name, "features": each.features, "tvm": each.tvm} for each in targets],
        "versions": cache.versions() | {"compiler": toolchain.version(target)},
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
