"""Makes the generated routines into Python functions for operands of given types."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunder_compiler.executors.llvm import machine
from thunder_compiler.executors.llvm.jit import libraries
from thunder_compiler.executors.llvm.jit.launcher import Step, Unlinked, launcher
from thunder_compiler.executors.llvm.library.linalg import attention, gemm, plans, winograd
from thunder_compiler.executors.llvm.library.linalg.microkernel import Geometry
from thunder_compiler.executors.llvm.library.linalg.packing import Layout
from thunder_compiler.ir import Shape, TensorType

_PARALLEL_WORK = 1 << 19  # multiplications that pay for waking the other threads


class Routine(NamedTuple):
    fn: Unlinked
    results: Sequence[TensorType]
    code: Callable[[], str]


def _geometry(target: machine.Machine) -> Geometry:
    return Geometry(16, 12) if target.vector_bytes == 64 else Geometry(8, 6)


@functools.cache
def _compiled(
    target: machine.Machine, generate: Callable[..., Any], *variant: Any
) -> tuple[libraries.Library, str]:
    """Compiles a routine, once for all sizes."""
    code = str(generate(_geometry(target), *variant))
    exports = ["prepare", "work"] if generate is winograd.generate else ["work"]
    return libraries.load(code, exports, machine=target), code


def _routine(
    plan: Any,
    tail: Sequence[int],
    inputs: int,
    results: Sequence[TensorType],
    scratch: int,
    steps: Sequence[Step],
    code: str,
) -> Routine:
    """The slots are the plan with its `tail`, the inputs, the results, and `scratch` floats."""
    words = array.array("q", [*plan, *tail])
    spare = [TensorType.dense([scratch], torch.float32, results[0].device)] if scratch else []
    types = [*results, *spare]
    releases_gil = any(step.grain < step.tasks for step in steps) or torch.get_num_threads() == 1
    # The launcher's own 64 bytes of scratch let a step name a slot twice.
    launch = launcher([int, *[None] * inputs], types, len(results), steps, 64, releases_gil, words)
    fn = launch.then(lambda linked: functools.partial(linked, words.buffer_info()[0]))
    return Routine(fn, results, lambda: f"; {plan}\n{code}")


def _slots(*numbers: int) -> list[tuple[int, int]]:
    return [(number, 0) for number in numbers]


def _threads(work: int) -> int:
    return torch.get_num_threads() if work >= _PARALLEL_WORK else 1


def _layout(along_k: bool) -> Layout:
    return Layout.ALONG_K if along_k else Layout.ACROSS_K


def product(
    a: TensorType,
    b: TensorType,
    result: TensorType,
    target: machine.Machine,
    start: Shape | None = None,
    tables: Sequence[int] = (),
) -> Routine:
    """Takes `a`, `b` and, if `start` gives its strides along the batch and the rows, an addend.

    `tables` has the offsets of the rows and then of the columns of `b`, if no strides give them.
    """
    geometry, threads = _geometry(target), _threads(result.numel * a.shape[-1])
    plan = plans.gemm_plan(a, b, start, geometry, threads)
    b_layout = Layout.TABLED if tables else _layout(b.strides[-1] != 1)
    library, code = _compiled(target, gemm.generate, _layout(a.strides[-1] == 1), b_layout)
    slots = _slots(0, 1, 2, 3, 0) if start is None else _slots(0, 1, 2, 4, 3)
    step = Step(library, "work", plan.tasks, 1 if threads > 1 else plan.tasks, slots)
    tail = [*tables, *[0] * geometry.width]
    return _routine(plan, tail, 2 if start is None else 3, [result], 0, [step], code)


def convolution(
    x: TensorType, result: TensorType, padding: Shape, target: machine.Machine
) -> Routine:
    """Takes a contiguous input and 3 x 3 weight."""
    threads = _threads(result.numel * x.shape[1] * 4)
    plan = plans.winograd_plan(x.shape, result.shape, padding, _geometry(target), threads)
    library, code = _compiled(target, winograd.generate)
    steps = [Step(library, phase, threads, 1, _slots(*range(5))) for phase in ("prepare", "work")]
    scratch = plan.shared_size + threads * plan.private_size
    return _routine(plan, (), 2, [result], scratch, steps, code)


def attend(
    operands: Sequence[TensorType],
    results: Sequence[TensorType],
    options: attention.Options,
    target: machine.Machine,
) -> Routine:
    """The operands and results are `attention.FORWARD` or `BACKWARD`, with or without a batch."""
    types, backward = [*operands, *results], len(results) == 3
    missing = 4 - operands[0].ndim
    q, k = ((1,) * missing + t.shape for t in operands[:2])
    threads = _threads(operands[0].numel * k[2] * 2)
    plan = plans.attention_plan(q, k, options, backward, _geometry(target), threads)
    library, code = _compiled(target, attention.generate, backward)
    strides = [stride for t in types for stride in ((0,) * missing + t.strides)[:3]]
    step = Step(library, "work", plan.workers, 1, _slots(*range(len(types) + 2)))
    scratch = plan.workers * plan.private_size
    return _routine(plan, strides, len(operands), results, scratch, [step], code)
