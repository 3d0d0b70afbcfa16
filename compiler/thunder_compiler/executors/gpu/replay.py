"""Captures a function as a CUDA graph, and replays it with results that the caller may keep."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_compiler.executors.gpu.first_run import Run, Tensors, is_capturing, summary, warn
from thunder_compiler.executors.results import copy_as, each_element_once, empty_like
from thunder_compiler.ir import TensorType, Trace
from thunder_compiler.torch_private import cuda

_MOST_CAPTURES = 4
_capturing = threading.Lock()  # torch allows one capture at a time in a process


class Graph:
    """The launches of one call of `function`, not yet run. `results` are the graph's own."""

    def __init__(self, function: Run, args: Sequence[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        self._graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(device):
            torch.cuda.synchronize()
            with torch.cuda.stream(_side_stream(device)):
                self.results = self._capture(lambda: function(*args))

    def _capture(self, function: Callable[[], Tensors]) -> Tensors:
        pool = torch.cuda.graph_pool_handle()
        self._graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return function()
        finally:
            try:
                self._graph.capture_end()
            except RuntimeError:
                self._recover(pool)
                raise

    def _recover(self, pool: Any) -> None:
        """A failed capture leaves the allocator and the random generator in capture mode."""
        with contextlib.suppress(RuntimeError):
            cuda.stop_allocating_to(self._device.index, pool)
        with contextlib.suppress(RuntimeError):
            other = torch.cuda.CUDAGraph()
            other.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device=self._device)
            finally:
                other.capture_end()

    def wait(self) -> None:
        """Order this stream after the last one that used the graph's memory."""
        if cuda.current_stream(self._device.index) != self._stream.cuda_stream:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._stream)
            self._stream = stream

    def replay(self) -> None:
        self._graph.replay()


class Replayed:
    """The first call runs as it is, the second is captured too, and later ones replay.

    A graph has fixed addresses. An input that keeps its address, such as a weight, is used where
    it lies; any other is copied in, and back out if it is `written`. One that is `pinned` shares
    written memory with another, and cannot be copied. Results are copied out of the graph.
    """

    def __init__(
        self, stretch: Trace, device: torch.device, written: Sequence[int], pinned: Sequence[int]
    ) -> None:
        self.replays = 0
        self._stretch = stretch
        self._function = stretch.to_function()
        self._device = device
        self._written = set(written)
        self._pinned = set(pinned)
        self._fixed: dict[int, int] | None = None  # the address of each input that has kept one
        self._buffers: dict[int, torch.Tensor] = {}
        self._graph: Graph | None = None
        self._captures = 0
        self._is_off = False
        self._lock = threading.Lock()

    def __call__(self, *args: torch.Tensor) -> Tensors:
        if self._is_off or is_capturing() or not self._lock.acquire(blocking=False):
            return self._function(*args)
        try:
            if self._fixed is None:
                self._fixed = {k: arg.data_ptr() for k, arg in enumerate(args)}
                return self._function(*args)
            moved = {k for k, address in self._fixed.items() if args[k].data_ptr() != address}
            if moved or self._graph is None:
                return self._capture(args, self._fixed, moved)
            return self._replay(self._graph, args)
        finally:
            self._lock.release()

    def _replay(self, graph: Graph, args: Tensors) -> Tensors:
        graph.wait()
        self._copy_in(args)
        graph.replay()
        self._copy_back(args)
        self.replays += 1
        types = (value.tensor for value in self._stretch.outputs)
        return tuple(map(_copy, graph.results, types))

    def _capture(self, args: Tensors, fixed: dict[int, int], moved: set[int]) -> Tensors:
        if self._graph is not None:
            self._graph.wait()
        self._graph = None
        self._captures += 1
        if self._captures >= _MOST_CAPTURES:
            moved |= fixed.keys() - self._pinned
        if moved & self._pinned:
            self._give_up("it writes into tensors that overlap, and whose addresses change")
            return self._function(*args)
        for k in moved:
            # A tensor made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                self._buffers[k] = empty_like(args[k])
            del fixed[k]
        operands = [self._buffers.get(k, arg) for k, arg in enumerate(args)]
        # This run gives the results, and loads whatever kernels the new addresses need.
        self._copy_in(args)
        results = self._function(*operands)
        self._copy_back(args)
        try:
            self._graph = Graph(self._function, operands, self._device)
        except Exception as error:
            self._give_up(f"its capture raised {type(error).__name__}: {error}")
        return results

    def _copy_in(self, args: Tensors) -> None:
        for k, buffer in self._buffers.items():
            _memory(buffer).copy_(_memory(args[k]))

    def _copy_back(self, args: Tensors) -> None:
        for k in self._written.intersection(self._buffers):
            args[k].data.copy_(self._buffers[k])

    def _give_up(self, problem: str) -> None:
        self._is_off, self._buffers = True, {}
        warn(f"{self._stretch.name} runs without a CUDA graph, because {summary(problem)}.")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() or 0 not in tensor.stride():
        return tensor
    return tensor[each_element_once(tensor.stride())]


def _copy(tensor: torch.Tensor, type: TensorType) -> torch.Tensor:
    copy = tensor.clone()
    return copy if copy.stride() == type.strides else copy_as(tensor, type)
