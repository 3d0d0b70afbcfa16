"""Removes the operations that nothing depends on."""

from collections.abc import Callable, Iterable, Sequence

from thunder_compiler.ir import Kernel, Op, Trace, Value, effects


def remove_dead_code(trace: Trace) -> Trace:
    """An unused operation stays if it can fail, writes, or advances a random generator."""
    return trace.with_ops(_needed(trace.ops, trace.outputs, effects.is_pure))


def open_where_needed(ops: Sequence[Op], outputs: Iterable[Value]) -> list[Op]:
    """Replace an operation by its parts where a later one reads a value from inside it."""
    return _needed(ops, outputs, lambda op: False)


def _needed(
    ops: Sequence[Op], outputs: Iterable[Value], optional: Callable[[Op], bool]
) -> list[Op]:
    live, kept, pending = set(outputs), [], list(ops)
    while pending:
        op = pending.pop()
        results = op.outputs
        used = not live.isdisjoint(results)
        hidden = live.intersection(results)
        live -= hidden
        if op.parts and not isinstance(op.target, Kernel) and _makes_any(op.parts, live):
            live |= hidden
            pending += op.parts
        elif used or not optional(op):
            live.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def _makes_any(ops: Sequence[Op], values: set[Value]) -> bool:
    return any(not values.isdisjoint(op.outputs) or _makes_any(op.parts, values) for op in ops)
