"""The `torch_compile` executor."""

from thunder_compiler.executors.base import Executor


class _Unwritten(Executor):
    name = "torch_compile"

    def unavailable(self) -> str:
        return "it is not written yet"


executor = _Unwritten()
