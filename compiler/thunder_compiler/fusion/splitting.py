"""Reductions in two stages, for rows that are too few or too long to be the unit of work."""

from __future__ import annotations

import math

import torch

from thunder_compiler.fusion.nests import REDUCTIONS, Access, Loop, Nest, Node
from thunder_compiler.ir import TensorType, Value
from thunder_compiler.ir.values import dense_strides

_FEW_ROWS = 8
_LONG_ROW = 1 << 15
_LONG_COLUMN = 256
_CACHED = 1 << 16  # elements


def reduces_columns(nest: Nest) -> bool:
    """Whether neighbours in memory mostly belong to different rows."""
    lead = 0
    for node in nest.loads + nest.stores:
        access = node.detail
        steps = [(abs(stride), k) for k, stride in enumerate(access.strides) if stride]
        if steps:
            lead += access.count(nest.sizes) * (1 if min(steps)[1] < nest.outer else -1)
    return lead > 0


def is_hard_to_share(nest: Nest) -> bool:
    """Whether whole rows would leave threads idle, or walk through memory in long steps."""
    if nest.rows * nest.row_length <= _CACHED:
        return False
    if reduces_columns(nest):
        return nest.row_length > _LONG_COLUMN
    return nest.rows < _FEW_ROWS and nest.row_length > _LONG_ROW


def has_second_sweep(nest: Nest) -> bool:
    """Whether some work on the elements of a row waits for a reduction over it."""
    rows = zip(nest.phases(), nest.varying(), strict=True)
    return any(phase > 1 or (phase and mask >> nest.outer) for phase, mask in rows)


def split_reduction(nest: Nest, chunk: int) -> tuple[list[Nest], list[Value]]:
    """Nests that reduce about `chunk` elements at a time, and then the partial results.

    Also returns the temporaries that hold those. The nest must have no second sweep.
    """
    loop, below = len(nest.sizes) - 1, 1
    while loop > nest.outer and below * nest.sizes[loop] <= chunk:
        loop, below = loop - 1, below * nest.sizes[loop]
    length = nest.sizes[loop]
    wish = min(max(chunk // below, 1), length)
    size = next((n for n in range(wish, wish // 2, -1) if length % n == 0), wish)
    whole, rest = divmod(length, size)

    # Partial results are indexed by (chunks of this loop, row loops above it, outer loops).
    shape = (whole + bool(rest), *nest.sizes[nest.outer : loop], *nest.sizes[: nest.outer])
    count = math.prod(shape) // nest.rows
    stores = nest.stores + nest.loads
    device = stores[0].detail.buffer.tensor.device if stores else torch.device("cpu")
    partials = {
        position: Value("partial", TensorType.dense(shape, node.dtype, device))
        for position, node in enumerate(nest.nodes)
        if node.op in REDUCTIONS
    }
    strides = dense_strides(shape)
    loops = nest.loops()
    shared = loops[nest.outer : loop] + loops[: nest.outer]
    varying = nest.varying()
    effects = [k for k, node in enumerate(nest.nodes) if node.op in ("store", "require")]
    early = [k for k in effects if varying[k] >> nest.outer]

    def first_stage(start: int, chunks: int, each: int) -> Nest:
        row = [Loop(each, loop), *loops[loop + 1 :]]
        part = nest.part(loop, start * size, start * size + chunks * each)
        part = part.with_loops([Loop(chunks, loop, each), *shared, *row], len(row))
        where = (start * strides[0], strides + (0,) * len(row))
        saves = [
            Node("store", part.nodes[k].dtype, (k,), Access(buffer, *where))
            for k, buffer in partials.items()
        ]
        part = Nest(part.sizes, part.inner, (*part.nodes, *saves))
        return part.keeping([*early, *range(len(nest.nodes), len(part.nodes))]).simplified()

    stages = [first_stage(0, whole, size)] + [first_stage(whole, 1, rest)] * bool(rest)
    last = nest.with_loops([*loops[: nest.outer], Loop(count, None)], 1)
    across = (*dense_strides(nest.sizes[: nest.outer]), nest.rows)
    nodes = [Node("load", v.tensor.dtype, (), Access(v, 0, across)) for v in partials.values()]
    source = {position: k for k, position in enumerate(partials)}
    for position, node in enumerate(last.nodes):
        args = (source[position],) if position in source else [len(source) + a for a in node.args]
        nodes.append(node._replace(args=tuple(args)))
    late = [len(source) + k for k in effects if k not in early]
    stages.append(Nest(last.sizes, 1, tuple(nodes)).keeping(late).simplified())
    return stages, list(partials.values())
