"""Lets an executor turn its operations into kernels. If it fails, torch runs them."""

import traceback
import warnings
from collections.abc import Callable

from thunder_compiler.errors import ThunderWarning
from thunder_compiler.executors.base import Executor
from thunder_compiler.ir import Op, Trace
from thunder_compiler.passes.dead_code import remove_dead_code


def lower(trace: Trace, executor: Executor, strict: bool, check: Callable[[Trace], None]) -> Trace:
    try:
        lowered = executor.lower(trace)
        check(lowered)
    except Exception as error:
        if strict:
            raise
        return _give_to_torch(trace, executor.name, error)
    return remove_dead_code(lowered).replace(notes=lowered.notes)


def _give_to_torch(trace: Trace, name: str, error: Exception) -> Trace:
    problem = f"{type(error).__name__}: {error}"
    warnings.warn(
        f"the executor {name!r} failed on {trace.name} ({problem}), so torch runs its operations. "
        "To report this, send the text of last_traces(f): it holds the traceback.",
        ThunderWarning,
        stacklevel=2,
    )

    def reassign(op: Op) -> Op:
        if op.executor != name:
            return op
        return op.replace(executor="torch", declined={**op.declined, name: f"it failed: {problem}"})

    notes = "".join(traceback.format_exception(error)).splitlines()
    return trace.with_ops(map(reassign, trace.ops)).replace(notes=tuple(notes))
