"""Turns `prims.update` into a write, on the base itself where nothing else needs that."""

from thunder_compiler.fusion.dataflow import Dataflow
from thunder_compiler.ir import Op, Trace, Value, map_values, prims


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


def _is_spent(flow: Dataflow, base: Value, position: int) -> bool:
    """Whether `base` is a whole tensor of the trace's own that is never read again."""
    return flow.memory(base) is base and flow.is_owned(base) and flow.last_use[base] == position
