"""What a CUDA build adds to `torch._C`. The capture tells C from Python, so all are C functions."""

import itertools
import types

import torch
from torch import _C

from gpu.simulated import library

_device = library.load()
_CUDA = 1  # c10::DeviceType
_pool_numbers = itertools.count(1)


def install():
    """Runs while torch is being imported, before `torch.cuda` is."""
    from torch import version

    version.cuda, _C._has_cuda = "12.8", True
    for name, function in _FUNCTIONS.items():
        setattr(_C, name, _device.builtin("torch._C", name, function))
    for model in (_CudaStreamBase, _CudaEventBase, _CUDAGraph, _MemPool):
        setattr(_C, model.__name__, _with_c_methods(model))
    _C._dynamo.guards._empty_strided_cuda = _device.builtin(
        "torch._C._dynamo.guards", "_empty_strided_cuda", _empty_strided
    )
    _C._CudaDeviceProperties = type(_device.properties)
    _C._cudart = types.ModuleType("torch._C._cudart")
    _C._cudart.cudaMemGetInfo = _device.builtin(
        "torch._C._cudart", "cudaMemGetInfo", _C._accelerator_getMemoryInfo
    )


def _with_c_methods(model):
    model.__module__ = "torch._C"
    for name, member in list(vars(model).items()):
        if isinstance(member, staticmethod):
            setattr(model, name, _device.builtin("torch._C", name, member.__func__))
        elif isinstance(member, property):
            setattr(model, name, property(_device.builtin("torch._C", name, member.fget)))
        elif isinstance(member, types.FunctionType):
            setattr(model, name, _device.method(_device.builtin("torch._C", name, member)))
    return model


class _CudaStreamBase(_C.Stream):
    def __new__(cls, priority=0, stream_ptr=None, **identity):
        if stream_ptr is not None:
            identity = {"stream_id": stream_ptr, "device_index": 0, "device_type": _CUDA}
        return _C.Stream.__new__(cls, **(identity or {"device": "cuda"}))

    cuda_stream = property(lambda self: self.stream_id)
    priority = property(lambda self: 0)


class _CudaEventBase(_C.Event):
    def __new__(cls, enable_timing=False, **_):
        return _C.Event.__new__(cls, "cuda", enable_timing=enable_timing)

    cuda_event = property(lambda self: self.event_id)


class _CUDAGraph:
    def __new__(cls, keep_graph=False):
        self = object.__new__(cls)
        self.__graph = _device.Graph()
        return self

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.__graph.begin(pool or (next(_pool_numbers), 0), capture_error_mode == "global")

    def capture_end(self):
        self.__graph.end()

    def replay(self):
        self.__graph.replay()

    def reset(self):
        self.__graph.reset()

    def pool(self):
        return self.__graph.pool()


class _MemPool:
    def __init__(self, *_):
        self.__id = (0, next(_pool_numbers))
        _device.use_pool(self.__id, 1)

    def __del__(self):
        _device.use_pool(self.__id, -1)

    def use_count(self):
        return _device.use_pool(self.__id, 0)

    id = property(lambda self: self.__id)


def _init():
    generator = _C.Generator("cuda")
    _device.start(generator._cdata)
    torch.cuda.default_generators = (generator,)
    torch.cuda._get_device_properties = _device.builtin(
        "torch.cuda", "_get_device_properties", lambda index: _device.properties
    )


def _empty_strided(shape, strides, dtype):
    """The real one passes the dispatcher by, so no mode sees it."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda._lazy_init()
    return _C._accelerator_exchangeDevice(index)


def _begin_pool(index, pool):
    _device.use_pool(pool, 1)
    _device.choose_pool(pool)


_FUNCTIONS = {
    "_cuda_init": _init,
    "_cuda_isInBadFork": lambda: False,
    "_cuda_getArchFlags": lambda: "sm_80",
    "_cuda_getCompiledVersion": lambda: 12080,
    "_cuda_getDeviceCount": lambda: 1,
    "_cuda_getDevice": lambda: 0,
    "_cuda_setDevice": lambda index: _exchange_device(index) and None,
    "_cuda_exchangeDevice": _exchange_device,
    "_cuda_maybeExchangeDevice": _exchange_device,
    "_cuda_hasPrimaryContext": lambda index: True,
    "_cuda_synchronize": _device.synchronize,
    "_cuda_getCurrentStream": lambda index: (_device.current_stream(), 0, _CUDA),
    "_cuda_getCurrentRawStream": lambda index: _device.current_stream(),
    "_cuda_getDefaultStream": lambda index: (0, 0, _CUDA),
    "_cuda_setStream": lambda stream_id, device_index, device_type: _device.set_stream(stream_id),
    "_cuda_isCurrentStreamCapturing": _device.is_capturing,
    "_graph_pool_handle": lambda: (0, next(_pool_numbers)),
    "_cuda_beginAllocateToPool": _begin_pool,
    "_cuda_beginAllocateCurrentThreadToPool": _begin_pool,
    "_cuda_endAllocateToPool": lambda index, pool: _device.choose_pool(None),
    "_cuda_releasePool": lambda index, pool: _device.use_pool(pool, -1) and None,
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_memoryStats": _C._accelerator_getDeviceStats,
    "_cuda_resetPeakMemoryStats": _C._accelerator_resetPeakStats,
    "_cuda_resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
    "_cuda_emptyCache": _C._accelerator_emptyCache,
    # The device has no workspaces of cuBLAS, and keeps no pinned memory for later.
    "_cuda_clearCublasWorkspaces": lambda: None,
    "_host_emptyCache": lambda: None,
}
