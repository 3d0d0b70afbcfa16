"""Lets an executor turn its operations into kernels. If it fails, torch runs them."""

from collections.abc import Callable

from thunder_compiler.executors.base import Executor
from thunder_compiler.ir import Op, Trace
from thunder_compiler.passes.dead_code import remove_dead_code
from thunder_compiler.passes.faults import Fault, report


def lower(trace: Trace, executor: Executor, strict: bool, check: Callable[[Trace], None]) -> Trace:
    try:
        lowered = executor.lower(trace)
        check(lowered)
    except Exception as error:
        if strict:
            raise
        return _give_to_torch(trace, executor.name, report(executor, trace, error))
    return remove_dead_code(lowered).replace(notes=lowered.notes)


def _give_to_torch(trace: Trace, name: str, fault: Fault) -> Trace:
    def reassign(op: Op) -> Op:
        if op.executor != name:
            return op
        return op.replace(executor="torch", declined={**op.declined, name: fault.reason})

    return trace.with_ops(map(reassign, trace.ops)).replace(notes=fault.notes)
