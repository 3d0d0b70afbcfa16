"""The targets through which a trace communicates with other ranks.

`work = all_reduce(x)` starts a collective and leaves `x` alone, and `(y,) = wait(work)` gives its
results. Neither has parts, so no pass merges, drops, repeats or reorders them.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from thunder_compiler.ir.ops import Op
from thunder_compiler.ir.targets import TorchCall


@dataclass(frozen=True)
class Collective(TorchCall):
    pass


@dataclass(frozen=True)
class Wait(TorchCall):
    pass


def communicates(ops: Iterable[Op]) -> bool:
    return any(isinstance(op.target, Collective) for op in ops)
