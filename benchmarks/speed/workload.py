"""What a workload is. Each module of workloads has a list of functions that make one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Workload:
    """`step(program)` is timed, where `program` is eager or compiled.

    `traffic` is the least number of bytes that a step must read and write. Only large workloads
    that are bound by memory state it. With a `tolerance`, a result may be that far from eager's
    as a share of its norm; without, it is compared element by element. `around` makes `program`
    from the one `part` that users give to torch.compile, where they do not give it the whole.
    """

    program: Callable[..., Any]
    step: Callable[[Callable[..., Any]], Any]
    traffic: int = 0
    tolerance: float = 0
    part: Callable[..., Any] | None = None
    around: Callable[[Any], Callable[..., Any]] = lambda program: program
    cuda_graphs: bool = False


def calling(program: Callable[..., Any], *args: Any, traffic: int = 0) -> Workload:
    return Workload(program, lambda run: run(*args), traffic)


def inferring(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Workload:
    @torch.no_grad()
    def step(run: Callable[..., Any]) -> Any:
        return run(*args, **kwargs)[0]

    return Workload(model.eval(), step)
