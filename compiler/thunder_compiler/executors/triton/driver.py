"""Loads and launches compiled kernels through the CUDA driver's C interface.

Triton's own launcher builds a C extension for each signature, so it needs a C compiler and
Python's headers, and its calling convention changes between releases. The driver's does not.
"""

import ctypes
import functools
import struct
import threading
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute
_DEFAULT_SHARED_BYTES = 48 * 1024
# Triton appends pointers to scratch memory, which our kernels do not use. The driver reads only
# as many parameters as the kernel declares, so there are null ones to spare.
_SPARE_PARAMETERS = 4


class DriverError(RuntimeError):
    pass


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    if status := library.cuInit(0):
        raise DriverError(f"cuInit failed with status {status}")
    return library


def _check(status: int, what: str) -> None:
    if status:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise DriverError(f"{what} failed: {(text.value or b'unknown error').decode()} ({status})")


def _call(name: str, *args: Any) -> None:
    _check(getattr(_library(), name)(*args), name)


class Context:
    """A device's primary context, which is the one torch uses. `with` makes it current.

    The calling thread may have another device current, or none: autograd's threads start so.
    """

    def __init__(self, index: int) -> None:
        device, self._handle = c_int(), c_void_p()
        _call("cuDeviceGet", byref(device), index)
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), device)
        self._push = _library().cuCtxPushCurrent_v2
        self._pop = _library().cuCtxPopCurrent_v2
        self._popped = byref(c_void_p())

    def __enter__(self) -> None:
        if status := self._push(self._handle):
            _check(status, "cuCtxPushCurrent")

    def __exit__(self, *_: object) -> None:
        self._pop(self._popped)


context = functools.cache(Context)


class Function:
    """A kernel on one device, with a fixed grid. Launch it inside that device's `context`.

    `layout` has a `struct` code of eight bytes for each parameter: `Q`, `q` or `d`.
    """

    def __init__(
        self,
        index: int,
        binary: bytes,
        name: str,
        layout: str,
        grid: int,
        threads: int,
        shared: int,
    ) -> None:
        module, self._handle = c_void_p(), c_void_p()
        with context(index):
            _call("cuModuleLoadData", byref(module), binary)
            _call("cuModuleGetFunction", byref(self._handle), module, name.encode())
            if shared > _DEFAULT_SHARED_BYTES:
                _call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        count = len(layout) + _SPARE_PARAMETERS
        self._values = (ctypes.c_uint64 * count)()
        first = ctypes.addressof(self._values)
        self._addresses = (c_void_p * count)(*range(first, first + 8 * count, 8))
        self._pack = struct.Struct(f"={layout}").pack_into
        self._config = _LaunchConfig((grid, 1, 1), (threads, 1, 1), shared)
        self._config_address = byref(self._config)
        self._launch = _library().cuLaunchKernelEx
        self._lock = threading.Lock()

    def __call__(self, stream: int, *arguments: int | float) -> None:
        with self._lock:
            self._pack(self._values, 0, *arguments)
            self._config.stream = stream
            status = self._launch(self._config_address, self._handle, self._addresses, None)
        if status:
            _check(status, "cuLaunchKernelEx")
