"""ATen operations written in primitives: one table of rules, filled by one file per family."""

from thunder_compiler.decompositions import (  # noqa: F401
    activations,
    arithmetic,
    creation,
    functions,
    indexing,
    logic,
    losses,
    movement,
    normalization,
    products,
    reductions,
    resizing,
    views,
    windows,
)
from thunder_compiler.decompositions.expansion import Decomposer, why_not

__all__ = ["Decomposer", "why_not"]
