"""Makes the generated routines into Python functions for operands of given types."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_compiler.errors import CheckFailed
from thunder_compiler.executors import memory
from thunder_compiler.executors.llvm import machine
from thunder_compiler.executors.llvm.launcher import Step, launcher
from thunder_compiler.executors.llvm.products import gemm, plans, winograd
from thunder_compiler.executors.llvm.products.tiles import Geometry
from thunder_compiler.ir import Kernel, Shape, TensorType

_SHARED_WORK = 1 << 19  # multiplications that pay for waking the other threads


def _geometry(target: machine.Machine) -> Geometry:
    return Geometry(16, 12) if target.vector_bytes == 64 else Geometry(8, 6)


@functools.cache
def _routine(
    target: machine.Machine, generate: Callable[..., Any], *variant: gemm.Layout
) -> tuple[machine.Library, str]:
    """Compiled once for all sizes."""
    code = str(generate(_geometry(target), *variant))
    exports = ["work"] if generate is gemm.generate else ["prepare", "work"]
    return machine.load(code, exports, machine=target), code


def _bound(
    plan: Sequence[int], inputs: int, made: Sequence[TensorType], steps: list[Step], is_long: bool
) -> Callable[..., Any]:
    """The plan is the first slot. The 64 bytes of scratch let a step name a slot twice."""
    words = array.array("q", plan)
    makers = [memory.maker(type) for type in made]
    launch = launcher([int, *[None] * inputs], makers, 1, steps, 64, is_long, words)
    return functools.partial(launch, words.buffer_info()[0])


def _layout(along_k: bool) -> gemm.Layout:
    return gemm.Layout.ALONG_K if along_k else gemm.Layout.ACROSS_K


def product(
    name: str,
    a: TensorType,
    b: TensorType,
    result: TensorType,
    target: machine.Machine,
    start: Shape | None = None,
    tables: Sequence[int] = (),
) -> Kernel:
    """Takes `a`, `b` and, if `start` gives its strides along the batch and the rows, an addend.

    `tables` has the offsets of the rows and then of the columns of `b`, if no strides give them.
    """
    geometry, is_long = _geometry(target), result.numel * a.shape[-1] >= _SHARED_WORK
    plan = plans.gemm_plan(a, b, start, geometry, torch.get_num_threads() if is_long else 1)
    b_layout = gemm.Layout.TABLED if tables else _layout(b.strides[-1] != 1)
    library, code = _routine(target, gemm.generate, _layout(a.strides[-1] == 1), b_layout)
    slots = (0, 1, 2, 3, 0) if start is None else (0, 1, 2, 4, 3)
    step = Step(library["work"], plan.tasks, 1 if is_long else plan.tasks, [(s, 0) for s in slots])
    words = [*plan, *tables, *[0] * geometry.width]
    fn = _bound(words, 2 if start is None else 3, [result], [step], is_long)
    return Kernel(name, fn, lambda: f"; {plan}\n{code}", "llvm", "a product is a kernel of its own")


def convolution(
    name: str, x: TensorType, result: TensorType, padding: Shape, target: machine.Machine
) -> Kernel:
    """Takes a contiguous input and 3 x 3 weight."""
    threads = torch.get_num_threads()
    plan = plans.winograd_plan(x.shape, result.shape, padding, _geometry(target), threads)
    library, code = _routine(target, winograd.generate)
    scratch = TensorType.dense([plan.shared_size + threads * plan.private_size], x.dtype, x.device)
    operands = [(slot, 0) for slot in range(5)]
    steps = [Step(library[phase], threads, 1, operands) for phase in ("prepare", "work")]
    launch = _bound(plan, 2, [result, scratch], steps, is_long=True)

    def run(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor]:
        try:
            return launch(x, weight)
        except CheckFailed:  # some output is not finite
            return (torch.conv2d(x, weight, padding=padding).contiguous(),)

    return Kernel(
        name, run, lambda: f"; {plan}\n{code}", "llvm", "a convolution is a kernel of its own"
    )
