"""Two array libraries on the emulated driver: one that selects its device and stream as CuPy does, and one that has
only the array API standard's `empty`."""

import contextlib
import ctypes
import types
from ctypes import byref, c_void_p

import numpy as np

DRIVER = ctypes.CDLL("libcuda.so.1")
CUDA, MANAGED = 2, 13
QUEUED = []  # the libraries' own kernels, kept alive


def call(function, *arguments):
    assert DRIVER[function](*arguments) == 0, function


def made(function, *arguments):
    call(function, byref(handle := c_void_p()), *arguments)
    return handle


class Device:
    selected, streams = [0], {}

    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return self.number == other.number

    def __enter__(self):
        self.selected.append(self.number)
        return self

    def __exit__(self, *_):
        self.selected.pop()


@contextlib.contextmanager
def context_of(number):
    call("cuCtxPushCurrent_v2", made("cuDevicePrimaryCtxRetain", number))
    yield
    made("cuCtxPopCurrent_v2")


@contextlib.contextmanager
def side_stream(number):
    with context_of(number):
        Device.streams[number] = made("cuStreamCreate", 0)
    yield Device.streams[number]
    del Device.streams[number]


def synchronize(number):
    with context_of(number):
        call("cuStreamSynchronize", Device.streams.get(number))


class Array:
    """`host` is its memory as it is now, whatever is still queued."""

    def __init__(self, host, number, kind=CUDA):
        self.host, self.number, self.kind, self.shape, self.dtype = host, number, kind, host.shape, host.dtype

    @classmethod
    def empty(cls, shape, dtype, number, kind=CUDA):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        with context_of(number):
            memory = made("cuMemAlloc_v2" if kind == CUDA else "cuMemAllocManaged", ctypes.c_size_t(nbytes), 1)
        return cls(np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(memory.value)), number, kind)

    @classmethod
    def of(cls, values, number=0, kind=CUDA):
        array = cls.empty(values.shape, values.dtype, number, kind)
        array.host[...] = values
        return array

    def get(self):
        synchronize(self.number)
        return self.host

    def __getitem__(self, index):
        return type(self)(self.host[index], self.number, self.kind)

    def __setitem__(self, index, other):
        QUEUED.append(ctypes.CFUNCTYPE(None)(lambda: self.host.__setitem__(index, other.host)))
        with context_of(self.number):
            call("cuLaunchHostFunc", Device.streams.get(self.number), QUEUED[-1], None)

    def __dlpack_device__(self):
        return self.kind, self.number

    def __dlpack__(self, stream=None):
        capsule, pointer = self.host.__dlpack__(), ctypes.pythonapi["PyCapsule_GetPointer"]
        pointer.restype = c_void_p
        (ctypes.c_int * 2).from_address(pointer(ctypes.py_object(capsule), b"dltensor") + 8)[:] = self.kind, self.number
        return capsule


class LikeCuPy(Array):
    device = property(lambda self: Device(self.number))

    @property
    def __cuda_array_interface__(self):
        return {
            "data": (self.host.ctypes.data, False),
            "stream": Device.streams.get(Device.selected[-1], c_void_p(1)).value,
        }

    def __array_namespace__(self):
        return types.SimpleNamespace(empty=lambda shape, dtype: self.empty(shape, dtype, Device.selected[-1]))


class Standard(Array):
    device = property(lambda self: self.number)

    def __array_namespace__(self):
        def empty(shape, *, dtype, device):
            assert not isinstance(dtype, str)
            return self.empty(shape, dtype, device)

        return types.SimpleNamespace(empty=empty, float32=np.float32, float64=np.float64)
