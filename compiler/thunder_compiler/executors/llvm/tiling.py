"""How a nest runs on a CPU: which loops fill the vector lanes, and which one threads share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from thunder_compiler.executors.llvm.machine import Machine
from thunder_compiler.executors.llvm.tiles import Block
from thunder_compiler.fusion import costs, splitting
from thunder_compiler.fusion.nests import REDUCTIONS, Loop, Nest
from thunder_compiler.ir import Shape, Value

_THREAD_WORK = 200_000  # less than this does not pay for waking a thread
_MAX_LANES = 64
_ROW_CHUNK = 1 << 13
_COLUMN_CHUNK = 32
_TRANSPOSE_BLOCK = 64


@dataclass(frozen=True)
class Tiling:
    """One trip covers a `block` of iterations, all at once, in the lanes of a vector."""

    nest: Nest
    block: Block
    shared: int | None  # threads each take a range of this loop's trips
    streamed: frozenset[int]  # the slots whose stores may pass the caches by

    def trips(self, loop: int) -> int:
        return -(-self.nest.sizes[loop] // self.block.widths[loop])

    @property
    def tasks(self) -> int:
        return 1 if self.shared is None else self.trips(self.shared)

    @property
    def grain(self) -> int:
        """The fewest trips that are worth a thread."""
        return -(-self.tasks // max(total_work(self.nest) // _THREAD_WORK, 1))


def total_work(nest: Nest) -> int:
    """In additions of one float."""
    total = 0
    for node, mask in zip(nest.nodes, nest.varying(), strict=True):
        each = 2 if node.op in ("load", "store") else costs.work(node.op)
        loops = len(nest.sizes) if node.op in REDUCTIONS else mask.bit_length()
        total += each * math.prod(nest.sizes[:loops]) * max(node.dtype.itemsize // 4, 1)
    return total


def staged(nest: Nest) -> tuple[list[Nest], list[Value]]:
    """Nests that do the same and suit caches and threads, and the temporaries between them."""
    if not nest.inner:
        return _blocked(nest), []
    reduces = any(node.op in REDUCTIONS for node in nest.nodes)
    if not reduces or not splitting.is_hard_to_share(nest) or splitting.has_second_sweep(nest):
        return [nest], []
    chunk = _ROW_CHUNK
    if splitting.reduces_columns(nest):
        # Wide rows are read as a few streams. Narrow ones lie together, so that many may be taken.
        chunk = max(_COLUMN_CHUNK, _ROW_CHUNK // nest.sizes[nest.outer - 1])
    (*stages, last), temporaries = splitting.split_reduction(nest, chunk)
    if not 1 < last.row_length <= nest.row_length // 4:
        return [nest], []
    rest, more = staged(last)
    return stages + rest, temporaries + more


def _blocked(nest: Nest) -> list[Nest]:
    """A transpose uses up the cache lines of both sides before it moves on."""
    across, last = _transposed_loop(nest), len(nest.sizes) - 1
    if across is None or nest.sizes[last] <= 2 * _TRANSPOSE_BLOCK or nest.sizes[across] < 16:
        return [nest]
    whole, rest = divmod(nest.sizes[last], _TRANSPOSE_BLOCK)
    loops = nest.loops()
    others = [loop for loop in loops[:last] if loop.source != across]
    blocks = [Loop(whole, last, _TRANSPOSE_BLOCK), loops[across], Loop(_TRANSPOSE_BLOCK, last)]
    edge = nest.part(last, whole * _TRANSPOSE_BLOCK, nest.sizes[last])
    return [nest.with_loops(others + blocks, 0), *[edge] * bool(rest)]


def _transposed_loop(nest: Nest) -> int | None:
    """A loop other than the last, along which an access is contiguous."""
    for node in [node for node in nest.loads if not node.args] + nest.stores:
        strides = node.detail.strides
        if 1 in strides[:-1] and strides[-1] > 4:
            return strides.index(1)
    return None


def tile(nest: Nest, machine: Machine, threads: int, streamed: frozenset[int]) -> Tiling:
    """The code is best for this many threads, and gives the same results on any number."""
    block = _block(nest, _lanes_in_a_register(nest, machine))
    return Tiling(nest, block, _shared_loop(nest, block, threads), streamed)


def _lanes_in_a_register(nest: Nest, machine: Machine) -> int:
    """For the widest type that the inner loop computes in. Positions beside floats do not count."""
    last = max(len(nest.sizes) - 1, 0)
    dtypes = [
        node.dtype for node, mask in zip(nest.nodes, nest.varying(), strict=True) if mask >> last
    ]
    floats = [max(dtype.itemsize, 4) for dtype in dtypes if dtype.is_floating_point]
    return machine.vector_bytes // max(floats or [dtype.itemsize for dtype in dtypes] or [4])


def _block(nest: Nest, native: int) -> Block:
    # Several registers at a time hide the latency of each step, and take longer to compile.
    body = sum(costs.work(node.op) for node in nest.nodes)
    registers = 4 if body <= 128 else 2 if body <= 400 else 1
    if total_work(nest) < _THREAD_WORK:
        registers = min(registers, 2 if body <= 32 else 1)
    lanes = min(native * registers, _MAX_LANES)

    sizes, order = nest.sizes, tuple(range(len(nest.sizes)))
    across = None if nest.inner else _transposed_loop(nest)
    if across is not None:
        side = min(native, 8)
        if min(sizes[across], sizes[-1]) >= side:
            widths = {across: side, order[-1]: side}
        else:
            widths = _widths(
                sizes, sorted([across, order[-1]], key=sizes.__getitem__), lanes, lanes
            )
    elif nest.inner and splitting.reduces_columns(nest):
        column = nest.outer - 1
        widths = _widths(sizes, [column, order[-1]], max(lanes, 2 * native), 2 * native)
        order = (*order[:column], *order[nest.outer :], column)
    else:
        widths = _widths(sizes, list(order[::-1]), _useful_lanes(nest, lanes, native), native)
        if len(widths) == 1 and (short := _interleaved_loop(nest)) is not None:
            widths = {short: sizes[short], order[-1]: min(widths[order[-1]], _MAX_LANES // 4)}
    return Block(tuple(widths.get(k, 1) for k in range(len(sizes))), order)


def _useful_lanes(nest: Nest, lanes: int, native: int) -> int:
    """Elements that lie apart are moved one by one, which wide vectors only make longer."""
    accesses = [n for n in nest.loads + nest.stores if any(n.detail.strides[-1:]) or n.args]
    apart = sum(abs(node.detail.strides[-1]) > 4 for node in accesses if nest.sizes)
    if not apart or nest.sizes[-1] < native:
        return lanes
    arithmetic = sum(costs.work(node.op) for node in nest.nodes)
    return 1 if 2 * apart > len(accesses) and arithmetic < 4 * apart and not nest.inner else native


def _interleaved_loop(nest: Nest) -> int | None:
    """A short loop whose iterations read neighbours, such as the colours of a pixel."""
    for node in nest.loads + nest.stores if nest.sizes else ():
        *strides, last = node.detail.strides
        if 1 in strides and 1 < last <= 4 and nest.sizes[strides.index(1)] <= last:
            return strides.index(1)
    return None


def _widths(sizes: Shape, loops: list[int], lanes: int, enough: int) -> dict[int, int]:
    """Give lanes to the first loop, and to the next one if that fills fewer than `enough`."""
    if not loops:
        return {}
    first = sizes[loops[0]]
    if first >= enough or len(loops) == 1:
        return {loops[0]: min(first, lanes)}
    second = 1 << max(lanes // first, enough).bit_length() - 1
    while second * first > _MAX_LANES:
        second //= 2
    return {loops[0]: first, loops[1]: min(second, sizes[loops[1]])}


def _shared_loop(nest: Nest, block: Block, threads: int) -> int | None:
    if total_work(nest) < 2 * _THREAD_WORK:
        return None
    trips = {k: -(-nest.sizes[k] // block.widths[k]) for k in range(nest.outer)}
    last = nest.outer - 1
    if last > 0 and block.widths[last] > 1 and nest.sizes[last] < 4096 and trips[0] > 1:
        del trips[last]  # threads would each take a short stretch, again and again
    loop = next((k for k, n in trips.items() if n % threads == 0 or n >= 16 * threads), None)
    if loop is None and trips:
        loop = max(trips, key=trips.__getitem__)
    return loop if loop is not None and trips[loop] > 1 else None
