"""Follows what a first call saves through saved tensor hooks, such as a checkpoint's."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from thunder_compiler.torch_private import autograd

# Set while a first call's checkpoint runs its function again, with the jitted calls in that.
repeating_first_call = contextvars.ContextVar("repeating_first_call", default=False)


class Packed:
    """What the outer pack hook made of a tensor, and a note of ours."""

    def __init__(self, inner: Any, note: Any) -> None:
        self.inner = inner
        self.note = note


class FirstGraph:
    """This is true while a graph holds tensors that eager saved through the caller's hooks."""

    def __init__(self) -> None:
        self._alive: weakref.WeakSet[Packed] = weakref.WeakSet()

    def __bool__(self) -> bool:
        return bool(self._alive)

    def add(self, packed: Packed) -> None:
        self._alive.add(packed)

    @contextlib.contextmanager
    def extended(self) -> Iterator[None]:
        """Also counts the tensors that are saved inside the block."""
        with wrapped(lambda _: None, lambda packed, unpack: unpack(packed.inner), self.add):
            yield


def wrapped(
    note: Callable[[torch.Tensor], Any],
    unpack: Callable[[Packed, Callable[[Any], torch.Tensor]], torch.Tensor],
    made: Callable[[Packed], None] = lambda _: None,
) -> contextlib.AbstractContextManager[Any]:
    """Returns saved tensor hooks that wrap those in force. With none in force it does nothing."""
    outer = autograd.saved_tensor_hooks()
    if outer is None:
        return contextlib.nullcontext()

    def pack(tensor: torch.Tensor) -> Packed:
        packed = Packed(outer[0](tensor), note(tensor))
        made(packed)
        return packed

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: unpack(packed, outer[1]))
