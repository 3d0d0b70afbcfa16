"""Moves a reduction up to the operation that computes its operand, so that one kernel does both.

Autograd sums a bias's gradient only after the layer's matrix products. By then the kernel that
made the operand has run, and the sum would read it from memory again.
"""

from collections import defaultdict

from thunder_compiler.fusion.dataflow import Dataflow
from thunder_compiler.ir import Kind, Trace, Value, prims


def reductions_first(trace: Trace, executor: str) -> Trace:
    flow = Dataflow(trace, executor)
    places: dict[int, int] = {}  # for each operation that moves, the one that it comes after
    reduced: dict[Value, int] = {}  # the same for the results of reductions, and what follows
    for position, op in enumerate(trace.ops):
        if not flow.is_ours(position):
            continue
        if op.target.kind is Kind.REDUCE:
            *chain, source = _back_to_source(flow, position)
            is_written = any(flow.is_written(flow.ops[k].args[0], source, position) for k in chain)
            if flow.is_ours(source) and not is_written:
                reduced[op.result] = places.get(source, source)
                for k in chain:
                    places.setdefault(k, reduced[op.result])
        elif (op.target.kind is Kind.VIEW or op.target is prims.cast) and op.args[0] in reduced:
            if not flow.is_written(op.args[0], -1, position):
                places[position] = reduced[op.result] = reduced[op.args[0]]
    followers = defaultdict(list)
    for position in sorted(places):
        followers[places[position]].append(position)
    staying = (k for k in range(len(trace.ops)) if k not in places)
    return trace.with_ops(trace.ops[k] for first in staying for k in (first, *followers[first]))


def _back_to_source(flow: Dataflow, position: int) -> list[int]:
    """Lists the positions of a reduction, the views and casts before it, and their operand."""
    chain = [position]
    while True:
        chain.append(flow.position.get(flow.ops[chain[-1]].args[0], len(flow.ops)))
        if not flow.is_ours(chain[-1]):
            return chain
        op = flow.ops[chain[-1]]
        is_own_cast = op.target is prims.cast and len(flow.uses[op.result]) == 1
        if op.target.kind is not Kind.VIEW and not is_own_cast:
            return chain
