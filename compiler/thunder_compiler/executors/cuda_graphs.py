"""Finds the stretches of a lowered trace that a CUDA graph can replay."""

from collections import Counter
from collections.abc import Callable

import torch

from thunder_compiler.executors.gpu.first_run import Supervised
from thunder_compiler.executors.gpu.replay import Replayed
from thunder_compiler.executors.stretches import is_alias, replace_stretches
from thunder_compiler.ir import Kernel, Kind, Op, Primitive, Trace, Value, effects, prims

DEVICE_TYPE = "cuda"
_FEWEST_LAUNCHES = 3  # a replay also copies inputs and results
_ON_THE_HOST = (prims.require, prims.check, prims.constant, prims.advance_versions)
# A bad index makes these assert in their kernels, so the host has nothing to wait for.
_ASSERT_ON_THE_GPU = frozenset(
    "embedding index_select gather scatter scatter_add index_add index_copy nll_loss_forward "
    "nll_loss2d_forward".split()
)
# Given a tensor for a number, these fetch it to the host.
_READ_A_VALUE = frozenset(["masked_fill", "index_fill", "linspace"])


def group(trace: Trace, finish: Callable[[Trace], Trace]) -> Trace:
    """`finish` runs the remaining passes on each stretch."""
    root = _memories(trace)

    def build(stretch: Trace) -> Kernel | None:
        if sum(not is_alias(op) for op in stretch.ops) < _FEWEST_LAUNCHES:
            return None
        changed = {root(value) for op in stretch.ops for value in effects.written(op)}
        sharing = Counter(map(root, stretch.inputs))
        written = [k for k, value in enumerate(stretch.inputs) if root(value) in changed]
        pinned = [k for k in written if sharing[root(stretch.inputs[k])] > 1]
        finished, device = finish(stretch), _device(stretch.ops[0])
        assert device is not None
        run = Replayed(finished, device, written, pinned)
        return Kernel(stretch.name, run, lambda: str(finished), is_fusion=False)

    grouped = replace_stretches(trace, "cuda_graph", _device, build)
    count = sum(isinstance(getattr(op.target, "fn", None), Replayed) for op in grouped.ops)
    note = f"{count} stretches of operations on a GPU are replayed as CUDA graphs"
    return grouped.replace(notes=(note,))


def _device(op: Op) -> torch.device | None:
    """The GPU on which the operation can be captured, if it can."""
    values = op.inputs + op.outputs
    if not values or not all(value.is_tensor for value in values):
        return None  # a graph would keep the number that it was captured with
    device, *others = {value.tensor.device for value in values}
    return device if device.type == DEVICE_TYPE and not others and _is_replayable(op) else None


def _is_replayable(op: Op) -> bool:
    """Whether it does nothing but launch the same kernels each time, without waiting for them."""
    target = op.target
    if is_alias(op):
        return True
    if isinstance(target, Kernel):
        return isinstance(target.fn, Supervised)
    if isinstance(target, Primitive):
        return target not in _ON_THE_HOST and _has_no_number(op)
    if not op.is_aten:
        return bool(op.parts) and all(map(_is_replayable, op.parts))
    arguments = [*op.args, *op.kwargs.values()]
    if target.namespace != "aten" or any(isinstance(x, torch.Generator) for x in arguments):
        return False
    if any(not v.is_tensor or v.tensor.device.type != DEVICE_TYPE for v in op.inputs + op.outputs):
        return False
    if op.name.removesuffix("_") in _READ_A_VALUE and any(not v.tensor.ndim for v in op.inputs):
        return False
    return op.name in _ASSERT_ON_THE_GPU or not effects.can_fail(op)


def _has_no_number(op: Op) -> bool:
    """On torch, a primitive copies a number from the host, and waits for that."""
    if op.target is prims.full:
        return False
    takes_numbers = op.target.kind is Kind.POINTWISE and op.target not in (prims.cast, prims.copy)
    return not takes_numbers or len(op.inputs) == len(op.args)


def _memories(trace: Trace) -> Callable[[Value], Value]:
    """Which values share memory, through renamings and the views inside kernels too."""
    root = effects.Storages(trace.ops).root
    renamed = {
        op.result: op.args[0]
        for op in trace.ops
        if is_alias(op) and not op.parts and type(op.result) is Value
    }

    def memory(value: Value) -> Value:
        while (value := root(value)) in renamed:
            value = renamed[value]
        return value

    return memory
