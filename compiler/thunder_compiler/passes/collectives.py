"""Moves the wait of each collective down to its first use, so that the work between overlaps it."""

from thunder_compiler.ir import Op, Trace, Value, effects, prims
from thunder_compiler.ir.collectives import Wait


def delay_waits(trace: Trace) -> Trace:
    """Moves each wait down, with the views and copies of its result. Nothing else moves."""
    order = {op: position for position, op in enumerate(trace.ops)}
    ops: list[Op] = []
    delayed: dict[Op, None] = {}
    makers: dict[Value, Op] = {}  # of the results of `delayed`

    def release(values: list[Value]) -> None:
        due = set()
        for value in values:  # grows meanwhile
            if (maker := makers.get(value)) in delayed:
                del delayed[maker]
                due.add(maker)
                values += maker.inputs
        ops.extend(sorted(due, key=order.__getitem__))

    for op in trace.ops:
        follows = any(makers.get(value) in delayed for value in op.inputs)
        if isinstance(op.target, Wait) or (follows and _only_moves(op)):
            delayed[op] = None
            makers.update(dict.fromkeys(op.outputs, op))
            continue
        if effects.is_writing(op):  # a wait can fail, and a copy may read what is overwritten
            ops += delayed
            delayed.clear()
        release(op.inputs)
        ops.append(op)
    return trace.with_ops([*ops, *delayed])


def _only_moves(op: Op) -> bool:
    is_copy = op.target is prims.update or op.name == "copy_on_copy"
    return is_copy or effects.is_view(op)
