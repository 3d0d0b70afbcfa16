"""The executor that takes anything, on any device."""

from thunder_compiler.executors.base import Executor
from thunder_compiler.ir import Op


class TorchExecutor(Executor):
    name = "torch"

    def decline(self, op: Op) -> None:
        return None


executor = TorchExecutor()
