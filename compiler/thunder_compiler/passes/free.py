"""Frees each tensor after its last use, so that the peak of memory is no higher than eager's."""

from thunder_compiler.ir import Expression, Op, Trace, prims


def free_after_last_use(trace: Trace) -> Trace:
    later = {*trace.outputs, *trace.inputs}
    later.update(op.result for op in trace.ops if op.target is prims.constant)
    ops: list[Op] = []
    for op in reversed(trace.ops):
        spent = [v for v in dict.fromkeys(op.inputs + op.outputs) if v.is_tensor and v not in later]
        later.update(spent)
        if spent and ops:
            template = "del " + ", ".join(f"{{{i}}}" for i in range(len(spent)))
            ops.append(Op(Expression("del", template), tuple(spent)))
        ops.append(op)
    return trace.with_ops(reversed(ops))
