"""Writes in place again, wherever nothing needs the old contents.

Functionalization made every write a copy. This pass runs when the order of the operations is
final, and expands each `OnCopy` and `prims.update` that torch runs into its in-place operator,
with a copy only if the operand is read later.
"""

from collections.abc import Iterator

import torch

from thunder_compiler.ir import (
    Expression,
    Kernel,
    Op,
    Trace,
    Value,
    effects,
    map_values,
    prims,
)
from thunder_compiler.ir.mutation import OnCopy
from thunder_compiler.torch_private import traits

aten = torch.ops.aten
_SAME = Expression("rename", "{0}")
_UNVERSIONED = Expression("data", "{0}.data")
_OVERWRITING = frozenset(["copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"])


def reuse_memory(trace: Trace) -> Trace:
    plan = _Plan(trace)
    ops: list[Op] = []
    for op in trace.ops:
        if op in plan.needless:
            continue
        ops += _expand(op, plan) if _copies(op) else [op]
    return trace.with_ops(ops)


def _copies(op: Op) -> list[tuple[Value, Value]]:
    """Each operand that the operation copies and then changes, with its copy."""
    if op.target is prims.update:
        return [(op.args[0], op.result)]
    if isinstance(op.target, OnCopy):
        inputs = op.inputs
        return [
            (inputs[slot], new) for slot, new in zip(op.target.copied, op.outputs, strict=False)
        ]
    return []


class _Plan:
    def __init__(self, trace: Trace) -> None:
        self.root = effects.Storages(trace.ops).root
        self.in_place: set[Value] = set()  # the copies that take the memory of their operand
        self.on_input: set[Value] = set()  # those of them for which that is an input's
        self.needless: set[Op] = set()
        self.last_read: dict[Value, int] = {}
        self.last_failure = -1
        foreign = set(trace.inputs)
        for index, op in enumerate(trace.ops):
            for value in _read(op):
                self.last_read[self.root(value)] = index
            if effects.can_fail(op):
                self.last_failure = index
            if isinstance(op.target, Kernel) and not op.target.is_fusion:
                foreign.update(
                    map(self.root, op.inputs + op.outputs)
                )  # a user's code may keep them
            foreign.update(leaf.result for leaf in op.leaves() if leaf.target is prims.constant)
        self.returned = {self.root(value) for value in trace.outputs}
        self.sources: dict[Value, tuple[Value, int]] = {}
        for index, op in enumerate(trace.ops):
            for old, new in _copies(op):
                if self._is_spent(old, new, op, index):
                    self.sources[new] = (old, index)
                    if self.root(old) not in foreign and self.root(old) not in self.returned:
                        self.in_place.add(new)
            if op.target is prims.write:
                self._write_early(op)

    def _is_spent(self, old: Value, new: Value, op: Op, index: int) -> bool:
        root = self.root(old)
        filled = old.tensor.is_dense and old.tensor.nbytes == root.tensor.nbytes
        if old.type != new.type or not (old is root or filled) or self.last_read[root] > index:
            return False
        slots = op.target.slots if isinstance(op.target, OnCopy) else (0,)
        others = [v for i, v in enumerate(op.inputs) if self.root(v) is root and i not in slots]
        return not others and sum(self.root(v) is root for v, _ in _copies(op)) == 1

    def _write_early(self, write: Op) -> None:
        """Drop a write back if each step that leads to it can work on the input itself."""
        destination, value = write.args
        chain = []
        while (root := self.root(value)) in self.sources and root not in self.returned:
            chain.append(root)
            value, index = self.sources[root]
            if self.root(value) is destination:
                if index > self.last_failure:
                    self.in_place.update(chain)
                    self.on_input.add(root)
                    self.needless.add(write)
                return


def _read(op: Op) -> list[Value]:
    """The tensors whose elements the operation may need."""
    if op.target is prims.write:
        return [op.args[1]]
    return [] if effects.is_view(op) or op.target is prims.advance_versions else op.inputs


def _expand(op: Op, plan: _Plan) -> Iterator[Op]:
    def step(target: object, args: tuple[object, ...], result: object, **kwargs: object) -> Op:
        return op.replace(target=target, args=args, kwargs=kwargs, result=result, parts=())

    copies = _copies(op)
    for old, new in copies:
        if new in plan.in_place:
            yield step(_UNVERSIONED if new in plan.on_input else _SAME, (old,), new)
        elif _is_overwritten(op):
            yield step(
                aten.new_empty_strided.default, (old, new.tensor.shape, new.tensor.strides), new
            )
        else:
            yield step(prims.copy, (old, new.tensor.strides), new)
    if op.target is prims.update:
        _, piece, strides, offset = op.args
        args = (op.result, piece.tensor.shape, strides, offset)
        window = Value("window", prims.strided.infer(*args))
        yield step(prims.strided, args, window)
        yield step(aten.copy_.default, (window, piece), None)
        return
    operands, renaming = op.inputs, dict(copies)
    for slot, views in op.target.slots.items():
        value = renaming[operands[slot]]
        for view in views:
            new = Value(view.outputs[0].name, view.outputs[0].type)
            result = map_values({view.outputs[0]: new}.get, view.result)
            yield step(view.target, (value, *view.args[1:]), result, **view.kwargs)
            value = new
        operands[slot] = value
    supply = iter(operands)
    args, kwargs = map_values(lambda _: next(supply), (op.args, op.kwargs))
    result = op.result[1] if len(op.outputs) > len(copies) else None
    yield step(op.target.operator, args, result, **kwargs)


def _is_overwritten(op: Op) -> bool:
    """Whether the operator sets each element of its copy, whatever that held."""
    if not isinstance(op.target, OnCopy) or any(op.target.slots.values()):
        return False
    operator = op.target.operator
    pointwise_out = traits.is_pointwise(operator) and bool(traits.out_arguments(operator))
    return pointwise_out or (
        operator.namespace == "aten" and traits.operator_name(operator) in _OVERWRITING
    )
