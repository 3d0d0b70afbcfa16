"""The choices that a user makes for one jitted function."""

from collections.abc import Callable
from dataclasses import dataclass

from thunder_compiler.executors.base import Executor
from thunder_compiler.ir import Trace


@dataclass(frozen=True)
class Options:
    executors: tuple[Executor, ...]  # in order of priority, `torch` last
    transforms: tuple[Callable[[Trace], Trace], ...] = ()
    strict: bool = False
    cuda_graphs: bool = False
    check_kernels: bool = True  # compare each GPU kernel with torch on its first run
    max_operations: int = 20_000
    max_traces: int = 32
