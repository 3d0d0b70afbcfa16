"""Gives each ATen operation that has a rule its parts in primitives."""

from thunder_compiler.decompositions import Decomposer
from thunder_compiler.ir import Op, Trace
from thunder_compiler.passes.number_ranges import check_number_ranges


def decompose(trace: Trace) -> Trace:
    decomposer = Decomposer()

    def visit(op: Op) -> Op:
        if op.parts:
            parts = tuple([visit(part) for part in op.parts])
        else:
            parts = decomposer.parts(op) if op.is_aten else ()
        if parts == op.parts:
            return op
        return Op(
            op.target, op.args, op.kwargs, op.result, op.origin, parts, op.executor, op.declined
        )

    return trace.with_ops(map(visit, check_number_ranges(trace).ops))
