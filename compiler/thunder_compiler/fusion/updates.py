"""Turns new contents into writes, on the old memory itself where nothing else needs that."""

from thunder_compiler.fusion.dataflow import Dataflow
from thunder_compiler.ir import Kind, Op, Trace, Value, map_values, prims


def updates_as_writes(trace: Trace, executor: str) -> Trace:
    if not any(op.target is prims.update and op.executor == executor for op in trace.ops):
        return trace
    flow = Dataflow(trace, executor)
    ops: list[Op] = []
    same: dict[Value, Value] = {}
    for position, original in enumerate(trace.ops):
        op = original.substitute(same)
        if op.target is not prims.update or op.executor != executor:
            ops.append(op)
            continue
        base, new, strides, offset = op.args
        if _is_spent(flow, original.args[0], position) and base.type == op.result.type:
            same[op.result] = base
        else:
            ops.append(op.replace(target=prims.copy, args=(base, op.result.tensor.strides)))
            base = op.result
        args = (base, new.tensor.shape, tuple(strides), offset)
        window = Value("window", prims.strided.infer(*args))
        ops.append(op.replace(target=prims.strided, args=args, result=window))
        ops.append(op.replace(target=prims.write, args=(window, new), result=None))
    result = map_values(lambda value: same.get(value, value), trace.result)
    return trace.replace(ops=tuple(ops), result=result)


def foreach_in_place(trace: Trace, executor: str) -> Trace:
    """Makes a foreach call, such as gradient clipping, store its results over its operands.

    One launch makes all of them, and would else hold the old and the new ones at once.
    """
    if not any(op.executor == executor and op.is_from_foreach for op in trace.ops):
        return trace
    flow = Dataflow(trace, executor)
    ops: list[Op] = []
    same: dict[Value, Value] = {}
    for position, op in enumerate(trace.ops):
        ops.append(op.substitute(same))
        if _is_foreach_step(flow, position) and flow.is_exposed(op.result):
            if old := _spent_operand(flow, op, op.result):
                same[op.result] = old
                ops.append(op.replace(target=prims.write, args=(old, op.result), result=None))
    result = map_values(lambda value: same.get(value, value), trace.result)
    return trace.replace(ops=tuple(ops), result=result)


def _is_foreach_step(flow: Dataflow, position: int) -> bool:
    op = flow.ops[position]
    return flow.is_ours(position) and op.is_from_foreach and op.target.kind is Kind.POINTWISE


def _spent_operand(flow: Dataflow, op: Op, new: Value) -> Value | None:
    """Finds a tensor like `new` that torch made, and that nothing reads once `new` is computed."""
    for value in op.inputs:
        root = flow.place(value).root
        position = flow.position.get(root)
        if position is None or flow.last_use[flow.memory(root)] != flow.position[op.result]:
            continue
        if _is_foreach_step(flow, position) and not flow.is_exposed(root):
            if root is value and (found := _spent_operand(flow, flow.ops[position], new)):
                return found
        elif not flow.is_ours(position) and value.type == root.type == new.type:
            if new.tensor.is_dense and _is_spent(flow, root, flow.position[op.result]):
                return root
    return None


def _is_spent(flow: Dataflow, base: Value, position: int) -> bool:
    """Tells whether `base` is a whole tensor that the trace made and never reads again."""
    return flow.memory(base) is base and flow.is_owned(base) and flow.last_use[base] == position
