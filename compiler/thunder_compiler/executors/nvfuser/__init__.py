"""The `nvfuser` executor."""

from thunder_compiler.executors.base import Executor


class _Unwritten(Executor):
    name = "nvfuser"

    def unavailable(self) -> str:
        return "it is not written yet"


executor = _Unwritten()
