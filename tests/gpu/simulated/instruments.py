"""What a test can measure and set on the simulated device."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from gpu.simulated import library

faults = []  # of generated kernels; the launch fails as well


@dataclass
class Counts:
    operators: Counter = field(default_factory=Counter)  # torch's, without views and allocations
    synchronizations: Counter = field(default_factory=Counter)  # by their cause
    kernels: int = 0  # Triton's
    graphs: int = 0  # replays; what a graph holds is counted neither then nor in its capture
    peak: int = 0  # the most bytes that were allocated, with those from before

    @property
    def launches(self):
        return self.operators.total() + self.kernels + self.graphs


@contextlib.contextmanager
def counting():
    """Gives the `Counts` of the block, which are filled in when it ends."""
    import torch

    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    counts, before = Counts(), Counter(library.load().counts())
    try:
        yield counts
    finally:
        events = Counter(library.load().counts()) - before
        counts.kernels, counts.graphs = events.pop("kernel", 0), events.pop("graph", 0)
        for event, number in events.items():
            kind, name = event.split(" ", 1)
            (counts.operators if kind == "operator" else counts.synchronizations)[name] = number
        counts.peak = torch.cuda.max_memory_allocated()


@contextlib.contextmanager
def memory_limit(size):
    """An allocation that would bring the total above `size` bytes raises OutOfMemoryError."""
    before = library.load().set_memory_limit(size)
    try:
        yield
    finally:
        library.load().set_memory_limit(before)


def take_assertions():
    """The device-side assertions that have failed. Until this call, synchronizations raise."""
    return library.load().take_assertions()


def take_faults():
    """The misaligned pointers and stray accesses of generated kernels since the last call."""
    taken, faults[:] = faults[:], []
    return taken
