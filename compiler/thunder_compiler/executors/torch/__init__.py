"""The executor that takes anything, on any device."""

from thunder_compiler.executors.base import Executor
from thunder_compiler.executors.torch.calls import direct_call
from thunder_compiler.executors.torch.views import collapse_views
from thunder_compiler.ir import Op, Trace


class TorchExecutor(Executor):
    name = "torch"

    def decline(self, op: Op) -> None:
        return None

    def lower(self, trace: Trace) -> Trace:
        """Choose the cheapest way to make each call from Python."""
        trace = collapse_views(trace)
        return trace.with_ops(map(direct_call, trace.ops))


executor = TorchExecutor()
