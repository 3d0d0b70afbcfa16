"""`torch.cuda` and `torch.accelerator`: facts are guarded, and waits for the device are repeated.

A trace runs on the device and stream that it is called on, so a change of either ends a capture.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch

from thunder_compiler.capture import inspection
from thunder_compiler.capture.session import Session
from thunder_compiler.capture.substitution import Substitutes
from thunder_compiler.errors import Unsupported
from thunder_compiler.ir import TorchCall
from thunder_compiler.torch_private import devices

TABLE = Substitutes()
substitute = TABLE.add

_STREAM_USES = (
    *(torch.cuda.Stream, torch.cuda.ExternalStream, torch.cuda.Event, torch.Stream, torch.Event),
    *(torch.cuda.set_stream, torch.accelerator.set_stream, torch.accelerator.current_stream),
    torch.Stream.__enter__,
    *(
        getattr(kind, name)
        for kind in (torch.Stream, torch.cuda.Stream)
        for name in ("wait_event", "wait_stream", "record_event", "query")
    ),
    *(
        getattr(kind, name)
        for kind in (torch.Event, torch.cuda.Event)
        for name in ("record", "wait", "query", "elapsed_time", "synchronize")
    ),
)


@substitute(devices.initialize_cuda)
def _initialize(session: Session) -> None:
    """Starts CUDA unobserved. That happens once in a process, so no later call repeats it."""
    with session.unobserved():
        devices.initialize_cuda()


@substitute(devices.call_when_initialized)
def _call_when_initialized(session: Session, function: Any, **_: Any) -> None:
    if not session.call(torch.cuda.is_initialized):
        raise Unsupported(
            "the call sets CUDA's random state before CUDA has started", "Set it outside."
        )
    session.call(function)


def _index(session: Session, device: Any) -> int:
    _initialize(session)
    index = session.call(devices.cuda_index, device, optional=True)
    inspection.inspect(session, index)
    return index


@substitute(torch.cuda.get_device_properties)
def _properties(session: Session, device: Any = None) -> Any:
    index = _index(session, device)
    with session.unobserved():
        found = torch.cuda.get_device_properties(index)
    session.reads.hold(found, "properties")
    return found


def _stream(getter: Any, identify: Any, session: Session, device: Any = None) -> Any:
    index = _index(session, device)
    session.global_state.ask(identify, index)
    with session.unobserved():
        found = getter(index)
    session.reads.hold(found, "stream")
    return found


for _getter, _identify in devices.CUDA_STREAM_GETTERS:
    substitute(_getter)(functools.partial(_stream, _getter, _identify))


def _keep_device(setter: Any, session: Session, index: int) -> Any:
    inspection.inspect(session, index)
    if index >= 0 and index != session.global_state.ask(devices.current_index):
        raise Unsupported(
            "the call makes another GPU the current one",
            "Select the GPU outside the function, or name it in each `device=`.",
        )
    with session.unobserved():
        return setter(index)


for _setter in devices.DEVICE_SETTERS:
    substitute(_setter)(functools.partial(_keep_device, _setter))


def _wait(session: Session, wait: Any, *args: Any) -> None:
    """Records a synchronization. Kernels may move past it, so the call also ends with one."""
    with session.unobserved():
        wait(*args)
    wait = functools.update_wrapper(functools.partial(wait, *args), wait)
    session.recorder.emit(TorchCall("synchronize", "", wait), ())
    session.writes.call(wait)


@substitute(torch.cuda.synchronize)
def _wait_for_gpu(session: Session, device: Any = None) -> None:
    _wait(session, torch.cuda.synchronize, _index(session, device))


@substitute(devices.synchronize)
def _wait_for_accelerator(session: Session, index: int) -> None:
    inspection.inspect(session, index)
    _wait(session, devices.synchronize, index)


@substitute(torch.cuda.Stream.synchronize)
def _wait_for_stream(session: Session, stream: torch.cuda.Stream) -> None:
    session.reads.hold(stream, "stream")
    _wait(session, torch.cuda.Stream.synchronize, stream)


def _empty_cache(empty: Any, session: Session) -> None:
    empty()
    session.writes.call(empty)


for _emptier in devices.CACHE_EMPTIERS:
    substitute(_emptier)(functools.partial(_empty_cache, _emptier))


@substitute(*_STREAM_USES)
def _use_streams(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported(
        "the call uses streams or events, and a trace runs on one stream",
        "Use them around the function, which runs on the stream that it is called on.",
    )


@substitute(torch.cuda.CUDAGraph, torch.cuda.CUDAGraph.replay, torch.cuda.graph)
def _use_graphs(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported(
        "the call captures or replays a CUDA graph",
        "Put the graph around the function, or pass `cuda_graphs=True`.",
    )


@substitute(torch.cuda.mem_get_info, *devices.MEMORY_STATISTICS)
def _measure_memory(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported(
        "the call measures the GPU's memory, which compiled code uses differently",
        "Measure around the function.",
    )
