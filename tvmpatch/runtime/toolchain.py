"""The system's compilers, which turn generated files into libraries."""

import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..core.targets import Target
from . import cache, nvrtc

RUNTIME = Path(__file__).parent
FLAGS = ["-O1", "-fPIC", "-fvisibility=hidden"]


def tool(name: str, target: Target) -> list[str]:
    """The command for "gcc", "objcopy" or "ar" that suits the target's architecture."""
    if target.machine != platform.machine():
        commands = [[f"{target.machine}-linux-gnu-{name}"]]
        package = f"gcc-{target.machine.replace('_', '-')}-linux-gnu"
    elif name == "gcc":
        commands, package = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["gcc"], ["cc"]], "gcc"
    else:
        commands, package = [[name]], "binutils"
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise RuntimeError(
        f"tvmpatch needs a C compiler to build a kernel, and did not find {commands[0][0]}. "
        f"Install it; on Debian or Ubuntu: sudo apt install {package}"
    )


def c_compiler(target: Target) -> list[str]:
    """The system's, or else the one of the `cc` extra, with the flags for threads."""
    try:
        return [*tool("gcc", target), "-fopenmp"]
    except RuntimeError as error:
        if os.environ.get("CC") or target.machine != platform.machine():
            raise
        if not (zig := importlib.util.find_spec("ziglang")) or not zig.origin:
            raise RuntimeError(f'{error}. Or install tvmpatch\'s `cc` extra: pip install "tvmpatch[cc]"') from None
    return [str(Path(zig.origin).with_name("zig")), "cc", f"--target={target.machine}-linux-gnu.2.17", "-pthread"]


def execute(*command: str | Path, cwd: Path | None = None) -> str:
    environment = os.environ | _zig_caches() if Path(command[0]).name == "zig" else None
    result = subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed:\n{result.stderr.strip()}")
    return result.stdout + result.stderr


def _zig_caches() -> dict[str, str]:
    """Zig's own choice needs a writable home folder. A relative path lies in the build's temporary folder."""
    return {"ZIG_GLOBAL_CACHE_DIR": str(cache.compilers_folder() or "zig-cache"), "ZIG_LOCAL_CACHE_DIR": "zig-cache"}


def version(target: Target) -> str:
    if target.is_cuda:
        return str(nvrtc.find(target))
    return f"gcc {execute(*tool('gcc', target), '-dumpversion').strip()}"


def _compiler(target: Target) -> list[str]:
    threads = "-pthread" if target.is_cuda else "-fopenmp"
    return [*(threads if word == "-fopenmp" else word for word in c_compiler(target)), *FLAGS, "-I."]


def compile_all(files: Sequence[Path], target: Target) -> list[Path]:
    """Turn the sources among `files`, which share a folder, into objects, on all cores."""
    _add_runtime(target, files[0].parent)

    def compile_one(file: Path) -> Path:
        if file.suffix != ".o":
            execute(*_compiler(target), "-c", file.name, cwd=file.parent)
        return file.with_suffix(".o")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(compile_one, files))


def link(files: Sequence[Path], target: Target, library: Path, flags: Sequence[str] = ()) -> None:
    """Build a shared library that needs no TVM. The files and the library share a folder, in which the tools run, so
    that no path ends up in the library. `flags` are for the linker."""
    names = [file.name for file in files] + _add_runtime(target, library.parent)
    linker = [word for flag in ("--strip-all", "--no-undefined", *flags) for word in ("-Xlinker", flag)]
    execute(*_compiler(target), "-shared", *names, "-o", library.name, *linker, "-lm", "-ldl", cwd=library.parent)


def archive(files: Sequence[Path], target: Target, library: Path, symbols: Sequence[str]) -> None:
    """Build a static library in which only `symbols` can be seen, so that two of them do not collide."""
    names, folder = [file.name for file in files] + _add_runtime(target, library.parent), library.parent
    # With -fopenmp, this would take in a private copy of libgomp.
    execute(*tool("gcc", target), "-r", "-nostdlib", *names, "-o", "all.o", cwd=folder)
    keep = [f"--keep-global-symbol={symbol}" for symbol in symbols]
    execute(*tool("objcopy", target), "--strip-debug", "--remove-section=.group", *keep, "all.o", cwd=folder)
    execute(*tool("ar", target), "rcsD", library.name, "all.o", cwd=folder)


def _add_runtime(target: Target, folder: Path) -> list[str]:
    """Put the runtime's headers and objects into `folder`, and name the objects."""
    for header in RUNTIME.glob("*.h"):
        shutil.copyfile(header, folder / header.name)
    compiler = tuple(_compiler(target))
    threads = ("launcher", "scratch") if "-fopenmp" in compiler else ("launcher", "scratch", "threads")
    objects = _runtime_objects(compiler, ("errors", "cuda_launch") if target.is_cuda else ("errors", *threads))
    for name, content in objects.items():
        (folder / name).write_bytes(content)
    return list(objects)


@functools.cache
def _runtime_objects(compiler: tuple[str, ...], names: tuple[str, ...]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="tvmpatch-") as scratch:
        for name in names:
            execute(*compiler, "-c", RUNTIME / f"{name}.c", "-o", f"{name}.o", cwd=Path(scratch))
        return {f"{name}.o": Path(scratch, f"{name}.o").read_bytes() for name in names}
