"""Sums columns in the kernel that sweeps the rows of the same data, as a norm's backward needs.

Each program of that kernel takes several rows and leaves one row of partial sums. A small second
kernel adds those up. There are no atomics, so the results repeat exactly.
"""

from collections.abc import Sequence

import torch

from thunder_compiler.executors.triton.tiling import COLUMN_SUM, can_sum_columns, tile
from thunder_compiler.fusion.merging import Memory, Unmergeable, merge
from thunder_compiler.fusion.nests import EFFECTS, REDUCTIONS, Access, Loop, Nest, Node
from thunder_compiler.fusion.splitting import has_second_sweep, over_partials, reduces_columns
from thunder_compiler.ir import TensorType, Value
from thunder_compiler.ir.values import dense_strides

_NEIGHBOURS = 8


def join(
    nests: Sequence[Nest], memory: Memory, processors: int, device: torch.device
) -> tuple[list[Nest], list[Value]]:
    """Nests that do the same in turn, and the temporaries for the partial sums."""
    result: list[Nest] = []
    partials: list[Value] = []
    for nest in nests:
        for at in reversed(range(max(0, len(result) - _NEIGHBOURS), len(result))):
            if joined := _joined(result[at], nest, memory, processors, device):
                result[at], finish, more = joined
                result.append(finish)
                partials += more
                break
            if _conflict(result[at], nest, memory):
                result.append(nest)
                break
        else:
            result.append(nest)
    return result, partials


def _joined(
    first: Nest, second: Nest, memory: Memory, processors: int, device: torch.device
) -> tuple[Nest, Nest, list[Value]] | None:
    """The nest that does the sweeps of both, the one that finishes the sums, and the partials."""
    if not _sums_columns(second) or not first.inner or reduces_columns(first):
        return None
    if (first.rows, first.row_length) != (second.row_length, second.rows):
        return None
    if not can_sum_columns(first) or _whole(first).isdisjoint(_whole(second)):
        return None
    columns, programs = second.sizes[: second.outer], _programs(first, processors)
    partials = {
        k: Value("partial", TensorType.dense((programs, *columns), node.dtype, device))
        for k, node in enumerate(second.nodes)
        if node.op == "sum"
    }
    effects = [k for k, node in enumerate(second.nodes) if node.op in EFFECTS]
    varying = second.varying()
    early = [k for k in effects if varying[k] >> second.outer]
    try:
        both = merge(first, _turned(second, partials, early), memory, on_gpu=True)
    except Unmergeable:
        return None
    if _programs(both, processors) != programs or not can_sum_columns(both):
        return None
    finish = over_partials(second, partials, [k for k in effects if k not in early])
    return both, finish, list(partials.values())


def _turned(nest: Nest, partials: dict[int, Value], early: list[int]) -> Nest:
    """The sweep of a nest that sums columns, with those columns as its row."""
    nodes = [n._replace(op=COLUMN_SUM) if n.op == "sum" else n for n in nest.nodes]
    strides = dense_strides(nest.sizes[: nest.outer]) + (0,) * nest.inner
    for k, buffer in partials.items():
        nodes.append(Node("store", nodes[k].dtype, (k,), Access(buffer, 0, strides)))
    kept = [*early, *range(len(nest.nodes), len(nodes))]
    loops: list[Loop] = nest.loops()
    sweep = Nest(nest.sizes, 0, tuple(nodes)).keeping(kept)
    return sweep.with_loops(loops[nest.outer :] + loops[: nest.outer], nest.outer)


def _programs(nest: Nest, processors: int) -> int:
    return tile(nest, processors, sums_columns=True).programs


def _sums_columns(nest: Nest) -> bool:
    reductions = [node for node in nest.nodes if node.op in REDUCTIONS]
    if not reductions or not all(n.op == "sum" and n.dtype.is_floating_point for n in reductions):
        return False
    return reduces_columns(nest) and not has_second_sweep(nest)


def _whole(nest: Nest) -> set[Value]:
    """The buffers of which each iteration has an element of its own."""
    accesses = [node.detail for node in nest.loads + nest.stores]
    return {a.buffer for a in accesses if a.count(nest.sizes) == nest.rows * nest.row_length}


def _conflict(a: Nest, b: Nest, memory: Memory) -> bool:
    """Whether the order of two nests matters."""

    def used(nodes: list[Node]) -> set[Value]:
        return {memory(node.detail.buffer) for node in nodes}

    return bool(used(a.stores) & used(b.loads + b.stores) or used(a.loads) & used(b.stores))
