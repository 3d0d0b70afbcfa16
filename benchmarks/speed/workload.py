"""What a workload is. Each module of workloads has a list of functions that make one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Workload:
    """`step(program)` is timed, where `program` is eager or compiled.

    `traffic` is the least number of bytes that a step must read and write. Only large workloads
    that are bound by memory state it.
    """

    program: Callable[..., Any]
    step: Callable[[Callable[..., Any]], Any]
    traffic: int = 0


def calling(program: Callable[..., Any], *args: Any, traffic: int = 0) -> Workload:
    return Workload(program, lambda run: run(*args), traffic)


def inferring(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Workload:
    @torch.no_grad()
    def step(run: Callable[..., Any]) -> Any:
        return run(*args, **kwargs)[0]

    return Workload(model.eval(), step)
