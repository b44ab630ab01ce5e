"""NVRTC, NVIDIA's compiler as a library. CUDA builds of PyTorch and CuPy bring it, so no toolkit is needed."""

import contextlib
import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from ...core.targets import Target
from ...runtime.background import imported
from . import driver

MAJORS = 12, 13  # Of CUDA. Code from the earlier one runs on more drivers, so it goes first.
INSTALL = 'Install tvmpatch\'s `cuda` extra, or a CUDA build of PyTorch: pip install "tvmpatch[cuda]"'


class Nvrtc:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        major = c_int()
        minor = c_int()
        count = c_int()
        self._library.nvrtcVersion(byref(major), byref(minor))
        self._library.nvrtcGetNumSupportedArchs(byref(count))
        numbers = (c_int * count.value)()
        self._library.nvrtcGetSupportedArchs(numbers)
        self.major = major.value
        self.minor = minor.value
        self.architectures = [f"sm_{n}" for n in numbers]
        for builtins in path.parent.glob(f"libnvrtc-builtins.so.{self.major}.{self.minor}"):
            ctypes.CDLL(str(builtins))  # NVRTC asks for it by name, and a package's folder is on no search path.

    def __str__(self) -> str:
        return f"NVRTC {self.major}.{self.minor}"

    def compile(self, source: str, target: Target) -> bytes:
        """Compile to machine code if it can. Unlike PTX, that also runs on the earlier drivers of its major version."""
        architecture = code_for(target, self.architectures) or ""
        options = (c_char_p * 2)(f"--gpu-architecture={architecture}".encode(), b"--std=c++17")
        program = c_void_p()
        self._library.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            if self._library.nvrtcCompileProgram(program, len(options), options):
                raise RuntimeError(f"{self} failed:\n{self._get('ProgramLog', program)[:-1].decode()}")
            return self._get("CUBIN" if architecture.startswith("sm_") else "PTX", program)
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _get(self, what: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._library[f"nvrtcGet{what}Size"](program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._library[f"nvrtcGet{what}"](program, buffer)
        return buffer.raw


def majors() -> list[int]:
    """The major versions of CUDA whose code this machine's driver runs. With no driver, that is all of them."""
    newest = driver.version()
    return [major for major in MAJORS if newest is None or major <= newest[0]]


def code_for(target: Target, known: Sequence[str]) -> str | None:
    """What to build for a GPU, given the architectures that a compiler knows. A GPU runs the machine code of earlier
    ones of its major version, and its driver compiles the PTX of any earlier one."""
    architecture = target.tvm["arch"]
    if architecture.removesuffix("a") in known:
        return architecture
    wanted, *numbers = (int(each.removeprefix("sm_").removesuffix("a")) for each in (architecture, *known))
    earlier = max((number for number in numbers if number < wanted), default=None)
    if earlier is None:
        return None
    return f"sm_{earlier}" if earlier // 10 == wanted // 10 else f"compute_{earlier}"


def find(target: Target) -> Nvrtc:
    """The NVRTC to build with. It prefers one that the driver is new enough for, then the nearest code, then the
    earliest."""
    architecture = target.tvm["arch"]
    found = installed()
    if not found:
        raise RuntimeError(f"tvmpatch needs NVRTC {' or '.join(map(str, MAJORS))} to build a CUDA kernel. {INSTALL}")
    offered = {each: code_for(target, each.architectures) for each in found}
    codes = {each: code for each, code in offered.items() if code}
    if not codes:
        known = (f"{each} builds for {each.architectures[0]} to {each.architectures[-1]}" for each in found)
        raise RuntimeError(f"cannot build for {architecture}: {', and '.join(known)}. {INSTALL}")

    def drawbacks(each: Nvrtc) -> tuple[bool, ...]:
        return each.major not in majors(), codes[each].startswith("compute"), codes[each] != architecture

    return min(codes, key=drawbacks)


def for_this_machine(target: Target) -> Nvrtc:
    found = find(target)
    if found.major not in majors():
        remedy = f"Update it, or install the package nvidia-cuda-nvrtc-cu{majors()[-1]}" if majors() else "Update it"
        newest = ".".join(map(str, driver.version() or ()))
        raise RuntimeError(f"NVIDIA's driver is for CUDA {newest}, and too old for {found}. {remedy}")
    return found


@functools.cache
def installed() -> list[Nvrtc]:
    """The NVRTCs of NVIDIA's Python packages, of which there may be several, or else conda's or the system's."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    paths = [path for folder in folders for path in Path(folder).glob("*/lib/libnvrtc.so.1[0-9]")]
    if not paths:
        finder = imported("cuda.pathfinder")
        with contextlib.suppress(finder.DynamicLibNotFoundError):
            paths = [Path(finder.load_nvidia_dynamic_lib("nvrtc").abs_path)]
    return sorted((each for each in map(Nvrtc, paths) if each.major in MAJORS), key=lambda each: each.major)
