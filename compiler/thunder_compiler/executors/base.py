"""What every executor is."""

from thunder_compiler.ir import Op, Trace


class Executor:
    """Claims operations, and then turns those that it claimed into something that runs."""

    name: str

    def unavailable(self) -> str | None:
        """Why this executor cannot run here and what to install, or None if it can."""
        return None

    def decline(self, op: Op) -> str | None:
        """Why this executor does not take the operation as a whole, or None if it does."""
        raise NotImplementedError

    def lower(self, trace: Trace) -> Trace:
        """Replace the operations whose `executor` is this one by calls of `Kernel`s.

        An operation that is not worth a kernel after all goes to `torch`, with the reason added
        to its `declined`.
        """
        return trace
