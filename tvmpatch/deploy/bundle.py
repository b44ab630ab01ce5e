"""Opening a bundle from Python. This needs only NumPy."""

import ctypes
import hashlib
import json
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..api import checks
from ..backends import Backend, backend_of
from ..core.plan import Spec, explaining
from ..frontends import arrays
from ..frontends.base import returned
from ..frontends.direct import DirectFrontend
from ..frontends.libraries import Array, is_tensor
from ..runtime.library import Library

FORMAT = 1
MANIFEST = "manifest.json"
# What a missing, cut or edited file raises. Any other error is the system's, such as a lack of permission.
DAMAGE = FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError, LookupError
CLOSE_ON_EXEC = 1  # This is a flag of `memfd_create`.

# A kernel has decisions for each of a bundle's targets: see `tvmpatch.compiler`.
Choices = Sequence[Mapping[str, Any] | None]

_opened: dict[str, Library] = {}  # The key is the library's checksum.


def read_manifest(directory: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        version = manifest["format"]
        if version == FORMAT and not all(Path(name).name == name for name in manifest["files"]):
            raise ValueError("it names a file outside the bundle")
    except DAMAGE as error:
        raise ValueError(f"{directory / MANIFEST} is missing, damaged or not a tvmpatch manifest: {error!r}") from None
    if version != FORMAT:
        raise ValueError(
            f"{directory} has bundle format {version}, and this tvmpatch reads {FORMAT}; it needs a newer one"
        )
    return manifest


def digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def kernels_checksum(manifest: dict[str, Any]) -> str:
    """Buffers are sized by the signatures, so a changed one must be noticed."""
    return hashlib.sha256(json.dumps([manifest["kernels"], manifest["targets"]], sort_keys=True).encode()).hexdigest()


def load(directory: str | os.PathLike[str]) -> dict[str, "Kernel"]:
    """A bundle's kernels by name."""
    directory = Path(directory)
    manifest = read_manifest(directory)
    try:
        name = f"lib{manifest['prefix']}.so"
        checksum = manifest["files"][name]
        content = (directory / name).read_bytes()
        if hashlib.sha256(content).hexdigest() != checksum:
            raise ValueError(f"{name} does not match its checksum")
        if kernels_checksum(manifest) != manifest["checksum"]:
            raise ValueError(f"{MANIFEST} does not match its checksum")
        machine = manifest["machine"]
    except DAMAGE as error:
        raise ValueError(f"the bundle {directory} is damaged: {error!r}; export it again") from None
    if machine != platform.machine():
        raise RuntimeError(f"{directory} is for {machine}, and this machine is {platform.machine()}")
    if checksum not in _opened:
        try:
            _opened[checksum] = Library(_in_memory(content), f"{manifest['prefix']}_last_error")
        except OSError as error:
            raise OSError(f"the bundle {directory} is whole, but this system cannot load it: {error}") from None
    backend = backend_of(manifest["targets"][0]["name"])
    return {key: Kernel(key, each, _opened[checksum], backend) for key, each in manifest["kernels"].items()}


def _in_memory(content: bytes) -> str:
    """A new path that holds it. The loader knows libraries by path, and would not notice that a new export has
    replaced one. Python has no `os.memfd_create` if it was built for an old C library, as conda-forge's is."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tvmpatch", CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return f"/proc/self/fd/{descriptor}"


class Kernel:
    """Call it with its inputs. `size=` gives the dynamic image sizes that their shapes do not tell, as for `fold`."""

    def __init__(self, name: str, signature: dict[str, Any], library: Library, backend: Backend) -> None:
        self.name = name
        self._backend = backend
        self.free = list(signature["free"])
        self.inputs = list(signature["inputs"])
        self.output = signature["output"]
        self._results = self.output if isinstance(self.output, list) else [self.output]
        suffixes = "", "_input_shape", "_result_shape" if len(self._results) > 1 else "_shape"
        self._run, self._input_shape, self._shape = (library.function(signature["symbol"] + s) for s in suffixes)
        self._types = [each["dtype"] for each in self.inputs]
        self._last: tuple[Any, list[int], list[Spec]] = None, [], []

    def __call__(self, *inputs: Array, size: Sequence[int] | None = None, out: Array | None = None) -> Array:
        with explaining(self.name):
            frontend, given = self._adopted(inputs, out)
            specs = [(x.shape, frontend.dtype(x)) for x in given]
            key = (specs, repr(size))
            known = self._last
            if known[0] != key:
                known = self._last = key, *self._check(specs, size)
            _, sizes, wanted = known
            results = frontend.results(wanted, given, out)
            dense = list(map(frontend.dense, given, self._types))
        context = frontend.context(results[0])  # On a CPU, asking for it also tells OpenMP the number of threads.
        stream = [context] if self._backend.has_streams else []
        self._run(*map(frontend.address, (*dense, *results)), *sizes, *stream)
        return returned(results, out)

    def _adopted(self, inputs: Sequence[Array], out: Any) -> tuple[DirectFrontend, list[Array]]:
        if len(inputs) != len(self.inputs):
            raise TypeError(f"the inputs are {', '.join(each['name'] for each in self.inputs)}; got {len(inputs)}")
        frontend, given = arrays.adopt_all({each["name"]: x for each, x in zip(self.inputs, inputs)})
        if frontend.device(given[0]).backend is not self._backend:
            raise ValueError(f"the inputs must be on {self._backend.title}, this bundle's device")
        written = out if isinstance(out, tuple | list) else [out]
        if any(map(frontend.is_tracked, [*given, *filter(is_tensor, written)])):
            raise ValueError(
                "a bundle's kernel has no derivative and cannot be traced; "
                "detach its tensors, use torch.no_grad(), or call tvmpatch's function"
            )
        return frontend, given

    def _check(self, specs: list[tuple[Any, str]], size: Sequence[int] | None) -> tuple[list[int], list[Spec]]:
        """The dynamic sizes, and the results."""
        found: dict[Any, int] = {}
        for each, (shape, dtype) in zip(self.inputs, specs):
            if dtype != each["dtype"]:
                raise TypeError(f"{each['name']} must have the type {each['dtype']}, got {dtype}")
            if len(shape) != len(each["shape"]):
                raise ValueError(f"{each['name']} must have the shape {each['shape']}, got {tuple(shape)}")
            found |= dict(zip(each["shape"], shape))
        missing = [name for name in self.free if name not in found]
        told = () if size is None else checks.shape("size", size)
        if len(missing) != len(told):
            raise ValueError(f"size must give the dynamic sizes that the inputs do not tell, {missing}; got {size!r}")
        sizes = [int((found | dict(zip(missing, told)))[name]) for name in self.free]
        buffer = (ctypes.c_int64 * 16)()
        for i, (each, (shape, _)) in enumerate(zip(self.inputs, specs)):
            self._input_shape(i, *sizes, ctypes.addressof(buffer))
            needed = tuple(buffer[: len(shape)])
            if tuple(shape) != needed:
                raise ValueError(f"{each['name']} must have the shape {needed}, got {tuple(shape)}")
        wanted = []
        for i, each in enumerate(self._results):
            which = [i] if len(self._results) > 1 else []
            self._shape(*which, *sizes, ctypes.addressof(buffer))
            wanted.append(Spec(tuple(buffer[: len(each["shape"])]), each["dtype"]))
        return sizes, wanted
