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
from typing import NamedTuple

from . import cache

RUNTIME = Path(__file__).parent
SUPPORT = RUNTIME / "support.h", RUNTIME / "errors.c"  # Every library has these.
FLAGS = ["-O1", "-fPIC", "-fvisibility=hidden"]


def tool(name: str, machine: str) -> list[str]:
    """The command for "gcc", "objcopy" or "ar" that builds for an architecture."""
    if machine != platform.machine():
        commands = [[f"{machine}-linux-gnu-{name}"]]
        package = f"gcc-{machine.replace('_', '-')}-linux-gnu"
    elif name == "gcc":
        commands = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["gcc"], ["cc"]]
        package = "gcc"
    else:
        commands, package = [[name]], "binutils"
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise RuntimeError(
        f"tvmpatch needs a C compiler to build a kernel, and did not find {commands[0][0]}. "
        f"Install it; on Debian or Ubuntu: sudo apt install {package}"
    )


def c_compiler(machine: str) -> list[str]:
    """The command for the system's C compiler, or else for Zig's, which the `cc` extra brings."""
    try:
        return tool("gcc", machine)
    except RuntimeError as error:
        if os.environ.get("CC") or machine != platform.machine():
            raise
        zig = importlib.util.find_spec("ziglang")
        if not zig or not zig.origin:
            raise RuntimeError(f'{error}. Or install tvmpatch\'s `cc` extra: pip install "tvmpatch[cc]"') from None
    return [str(Path(zig.origin).with_name("zig")), "cc", f"--target={machine}-linux-gnu.2.17"]


def is_zig(command: Sequence[str | Path]) -> bool:
    return Path(command[0]).name == "zig"


def execute(*command: str | Path, cwd: Path | None = None) -> str:
    environment = os.environ | _zig_caches() if is_zig(command) else None
    result = subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed:\n{result.stderr.strip()}")
    return result.stdout + result.stderr


def _zig_caches() -> dict[str, str]:
    """Zig's own choice needs a writable home folder. A relative path lies in the build's temporary folder."""
    return {"ZIG_GLOBAL_CACHE_DIR": str(cache.compilers_folder() or "zig-cache"), "ZIG_LOCAL_CACHE_DIR": "zig-cache"}


class Toolchain(NamedTuple):
    """Builds libraries for one backend. Each method's files share a folder. The tools run in it, so that no path ends
    up in a library."""

    machine: str
    compiler: tuple[str, ...]  # This is its command, with the flags for threads.
    support: tuple[Path, ...]  # Kernels need these C sources and headers.

    def compile_all(self, files: Sequence[Path]) -> list[Path]:
        """Turn the sources among `files` into objects, on all cores."""
        self._add_support(files[0].parent)

        def compile_one(file: Path) -> Path:
            if file.suffix != ".o":
                execute(*self._command, "-c", file.name, cwd=file.parent)
            return file.with_suffix(".o")

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(compile_one, files))

    def link(self, files: Sequence[Path], library: Path, flags: Sequence[str] = ()) -> None:
        """Build a shared library that needs no TVM. The `flags` are for the linker."""
        names = [file.name for file in files] + self._add_support(library.parent)
        linker = [word for flag in ("--strip-all", "--no-undefined", *flags) for word in ("-Xlinker", flag)]
        execute(*self._command, "-shared", *names, "-o", library.name, *linker, "-lm", "-ldl", cwd=library.parent)

    def archive(self, files: Sequence[Path], library: Path, symbols: Sequence[str]) -> None:
        """Build a static library in which only `symbols` can be seen, so that two of them do not collide."""
        folder = library.parent
        names = [file.name for file in files] + self._add_support(folder)
        # With -fopenmp, this would take in a private copy of libgomp.
        execute(*tool("gcc", self.machine), "-r", "-nostdlib", *names, "-o", "all.o", cwd=folder)
        keep = [f"--keep-global-symbol={symbol}" for symbol in symbols]
        execute(*tool("objcopy", self.machine), "--strip-debug", "--remove-section=.group", *keep, "all.o", cwd=folder)
        execute(*tool("ar", self.machine), "rcsD", library.name, "all.o", cwd=folder)

    @property
    def _command(self) -> tuple[str, ...]:
        return *self.compiler, *FLAGS, "-I."

    def _add_support(self, folder: Path) -> list[str]:
        """Put the support's headers and objects into `folder`, and name the objects."""
        files = *SUPPORT, *self.support
        for header in (file for file in files if file.suffix == ".h"):
            shutil.copyfile(header, folder / header.name)
        objects = _compiled_once(self._command, tuple(file for file in files if file.suffix == ".c"))
        for name, content in objects.items():
            (folder / name).write_bytes(content)
        return list(objects)


@functools.cache
def _compiled_once(command: tuple[str, ...], sources: tuple[Path, ...]) -> dict[str, bytes]:
    objects = {}
    with tempfile.TemporaryDirectory(prefix="tvmpatch-") as scratch:
        for source in sources:
            name = f"{source.stem}.o"
            execute(*command, f"-I{RUNTIME}", "-c", source, "-o", name, cwd=Path(scratch))
            objects[name] = Path(scratch, name).read_bytes()
    return objects
