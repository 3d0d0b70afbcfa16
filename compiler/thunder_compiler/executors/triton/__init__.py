"""The `triton` executor."""

from thunder_compiler.executors.base import Executor


class _Unwritten(Executor):
    name = "triton"

    def unavailable(self) -> str:
        return "it is not written yet"


executor = _Unwritten()
