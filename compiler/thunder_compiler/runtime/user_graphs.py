"""Keeps alive what a CUDA graph of the user's has captured of a program."""

from collections.abc import Callable
from typing import Any

import torch

from thunder_compiler.executors.gpu.first_run import is_capturing
from thunder_compiler.ir import Program, Trace

_captured: set[Trace] = set()


def capturable(program: Program) -> Callable[..., Any]:
    """Returns the program's `run`. On a GPU it is wrapped, to notice a CUDA graph's capture.

    The graph holds only the addresses of constants and kernels, and may outlive the function.
    Nothing tells when it goes, so those stay for good.
    """
    run, values = program.run, (v for op in program.traces[-1].ops for v in op.inputs + op.outputs)
    on_gpu = (value.is_tensor and value.tensor.device.type == "cuda" for value in values)
    if not (torch.cuda.is_initialized() and any(on_gpu)):
        return run
    # These have all kernels, and none of our own graphs with their memory.
    lowered = [t for t in program.traces + program.backward_traces if t.stage == "reuse memory"]

    def run_noting_captures(*inputs: Any) -> Any:
        if is_capturing():
            _captured.update(lowered)
        return run(*inputs)

    return run_noting_captures
