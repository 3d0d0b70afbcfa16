"""Moves what a CUDA graph cannot hold out of its way, to before it or after it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from thunder_compiler.ir import Kernel, Op, Value, effects
from thunder_compiler.ir.aliases import is_alias
from thunder_compiler.ir.targets import Scope


def phases(
    ops: Sequence[Op], captured: Collection[Op], memory: Callable[[Value], Value]
) -> dict[Op, int]:
    """Numbers the operations, so that sorting by number keeps their meaning.

    Odd phases are for graphs, whose operations keep their order. Even ones are for the rest.
    """
    phase: dict[Op, int] = {}
    made: dict[Hashable, int] = {}
    read: dict[Hashable, int] = {}
    written: dict[Hashable, int] = {}
    graph, floor, last_effect = 1, 0, 0
    views = {op for op in ops if is_alias(op) and all(value.is_tensor for value in op.inputs)}
    for op in ops:
        earliest = _latest(made, op.inputs)
        if op not in views:
            reads = list[Hashable](map(memory, op.inputs))
            writes = _changed(op, memory)
            earliest = max(earliest, floor, _latest(written, reads + writes), _latest(read, writes))
            if op in captured:
                earliest = graph = max(graph, earliest | 1)
            else:
                earliest = _phase_on_host(op, earliest, graph, last_effect)
                if not effects.is_pure(op):
                    last_effect = earliest
                if effects.can_fail(op):  # a check protects all that follows it
                    floor = earliest
            read.update({key: max(earliest, read.get(key, 0)) for key in reads})
            written.update(dict.fromkeys(writes, earliest))
        phase[op] = earliest
        made.update(dict.fromkeys(op.outputs, earliest))
    _delay_views(ops, views, phase)
    return phase


def _latest(phase_of: dict[Hashable, int], keys: Iterable[Hashable]) -> int:
    return max((phase_of.get(key, 0) for key in keys), default=0)


def _changed(op: Op, memory: Callable[[Value], Value]) -> list[Hashable]:
    """Returns the memory that it writes, and the devices whose generators it advances."""
    changed: list[Hashable] = [memory(value) for value in effects.written(op)]
    if effects.is_random(op):
        changed += [value.tensor.device for value in op.inputs + op.outputs if value.is_tensor]
    return changed


def _phase_on_host(op: Op, earliest: int, graph: int, last_effect: int) -> int:
    """Picks the phase of an operation outside the graphs: before the open graph, if possible.

    A write does not, because the graph may yet run out of memory. Effects keep their order.
    """
    stays_behind = effects.is_writing(op) or _is_opaque(op)
    earliest = max(earliest, graph + 1 if stays_behind else graph - 1)
    if not effects.is_pure(op):
        earliest = max(earliest, last_effect)
    return earliest + earliest % 2


def _is_opaque(op: Op) -> bool:
    """Tells whether an operation may touch more than its operands, as user code or a collective."""
    if isinstance(op.target, Kernel) and not op.target.is_fusion:
        return True
    return effects.is_random(op) and effects.can_fail(op) and not isinstance(op.target, Scope)


def _delay_views(ops: Sequence[Op], views: set[Op], phase: dict[Op, int]) -> None:
    """A view joins its first reader, since a graph makes views for free."""
    first_read: dict[Value, int] = {}
    last = (max(phase.values(), default=0) | 1) + 1
    for op in reversed(ops):
        if op in views:
            phase[op] = min((first_read.get(value, last) for value in op.outputs), default=last)
        for value in op.inputs:
            first_read[value] = min(phase[op], first_read.get(value, last))
