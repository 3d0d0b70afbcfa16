"""Removes the operations that nothing depends on."""

from collections.abc import Iterable, Sequence

from thunder_compiler.ir import Op, Trace, Value, effects, liveness


def remove_dead_code(trace: Trace) -> Trace:
    """Drops unused operations, unless they can fail, write, or advance a random generator."""
    return trace.with_ops(liveness.needed(trace.ops, trace.outputs, effects.is_pure))


def open_where_needed(ops: Sequence[Op], outputs: Iterable[Value]) -> list[Op]:
    """Replace an operation by its parts where a later one reads a value from inside it."""
    return liveness.needed(ops, outputs, lambda op: False)
