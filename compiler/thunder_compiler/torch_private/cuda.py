"""Streams and memory pools, below torch.cuda's objects."""

from typing import Any

import torch


def current_stream(index: int) -> int:
    """The handle of this thread's current stream. `torch.cuda.current_stream` takes 5 µs more."""
    return torch._C._cuda_getCurrentRawStream(index)


def stop_allocating_to(index: int, pool: Any) -> None:
    """What the end of a capture does, and leaves undone when the capture has failed."""
    torch._C._cuda_endAllocateToPool(index, pool)
