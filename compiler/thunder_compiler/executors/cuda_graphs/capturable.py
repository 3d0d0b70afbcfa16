"""Which operations a CUDA graph can hold."""

from collections.abc import Collection, Iterable

import torch

from thunder_compiler.executors import attention_seeds
from thunder_compiler.executors.gpu.first_run import Supervised
from thunder_compiler.executors.stretches import is_alias
from thunder_compiler.ir import Kernel, Op, Primitive, Value, effects, prims

_NUMBERS = (bool, int, float)
_ON_THE_HOST = (prims.constant, prims.advance_versions)
# Given a tensor for a number, these fetch it to the host.
_READ_A_VALUE = frozenset(["masked_fill", "index_fill", "linspace"])


def devices(ops: Collection[Op], changing: Iterable[Value]) -> dict[Op, torch.device]:
    """The GPU of each operation that can be captured.

    A graph keeps the numbers that it was captured with. So it holds nothing that follows from the
    numbers in `changing`, or from one that was read out of a tensor or a generator.
    """
    seeds, unsteady = attention_seeds.among(ops), set(changing)
    found = {}
    for op in ops:
        if any(v in unsteady or v.type not in _NUMBERS for v in op.inputs) or not op.inputs:
            unsteady.update(value for value in op.outputs if not value.is_tensor)
        if unsteady.isdisjoint(op.inputs) and (device := _device(op, seeds)):
            found[op] = device
    return found


def _device(op: Op, seeds: Collection[Value]) -> torch.device | None:
    values = [value for value in op.inputs if value.type not in _NUMBERS] + op.outputs
    if not all(value.is_tensor for value in values):
        return None
    used = {value.tensor.device for value in values if value not in seeds}
    if len(used) != 1 or (device := used.pop()).type != "cuda":
        return None
    if is_alias(op):  # at a run-time offset, it is cheaper to make than to capture again
        return device if all(value.is_tensor for value in op.inputs) else None
    return device if _only_launches(op, seeds) else None


def _only_launches(op: Op, seeds: Collection[Value]) -> bool:
    """Whether it does nothing but launch the same kernels each time, without waiting for them."""
    target = op.target
    if is_alias(op):
        return True
    if effects.can_fail(op):
        return False
    if isinstance(target, Kernel):
        return isinstance(target.fn, Supervised)
    if isinstance(target, Primitive):
        return target not in _ON_THE_HOST
    if not op.is_aten:
        return bool(op.parts) and all(_only_launches(part, seeds) for part in op.parts)
    if any(isinstance(x, torch.Generator) for x in (*op.args, *op.kwargs.values())):
        return False
    tensors = [v.tensor for v in op.inputs if v.is_tensor]
    if op.name.removesuffix("_") in _READ_A_VALUE and any(not type.ndim for type in tensors):
        return False
    values = [v for v in op.inputs if v.type not in _NUMBERS] + op.outputs
    return all(v in seeds or (v.is_tensor and v.tensor.device.type == "cuda") for v in values)
