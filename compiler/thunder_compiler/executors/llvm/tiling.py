"""How a nest runs on a CPU: which loops fill the vector lanes, and which one threads share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from thunder_compiler.executors.llvm.machine import Machine
from thunder_compiler.fusion import costs, splitting
from thunder_compiler.fusion.nests import Access, Loop, Nest
from thunder_compiler.ir import Shape, Value

_THREAD_WORK = 200_000  # less than this does not pay for waking a thread
_MANY_TRIPS = 64
_ROW_CHUNK = 1 << 13
_COLUMN_CHUNK = 16
_TRANSPOSE_BLOCK = 64


@dataclass(frozen=True)
class Tiling:
    """One iteration covers `widths[k]` steps of loop `k`, all at once, in the lanes of a vector."""

    nest: Nest
    widths: Shape
    shared: int | None  # threads each take a range of this loop's iterations

    def trips(self, loop: int) -> int:
        return -(-self.nest.sizes[loop] // self.widths[loop])

    @property
    def tasks(self) -> int:
        return 1 if self.shared is None else self.trips(self.shared)

    @property
    def grain(self) -> int:
        """The fewest iterations that are worth a thread."""
        return -(-self.tasks // max(total_work(self.nest) // _THREAD_WORK, 1))


def total_work(nest: Nest) -> int:
    """In additions of one float."""
    total = 0
    for node, mask in zip(nest.nodes, nest.varying(), strict=True):
        each = 2 if node.op in ("load", "store") else costs.work(node.op)
        times = math.prod(nest.sizes[: mask.bit_length()])
        total += each * times * max(node.dtype.itemsize // 4, 1)
    return total


def staged(nest: Nest) -> tuple[list[Nest], list[Value]]:
    """Nests that do the same and suit caches and threads, and the temporaries between them."""
    if not nest.inner:
        return _blocked(nest), []
    if not splitting.is_hard_to_share(nest) or splitting.has_second_sweep(nest):
        return [nest], []
    chunk = _ROW_CHUNK
    if splitting.reduces_columns(nest):
        # Wide rows are read as a few streams. Narrow ones lie together, so that many may be taken.
        chunk = max(_COLUMN_CHUNK, _ROW_CHUNK // nest.rows)
    (*stages, last), temporaries = splitting.split_reduction(nest, chunk)
    if 4 * last.row_length > nest.row_length:
        return [nest], []
    rest, more = staged(last)
    return stages + rest, temporaries + more


def _blocked(nest: Nest) -> list[Nest]:
    """A transpose uses up the cache lines of both sides before it moves on."""
    across = _transposed_loop(nest)
    last = len(nest.sizes) - 1
    if across is None or nest.sizes[last] <= 2 * _TRANSPOSE_BLOCK or nest.sizes[across] < 16:
        return [nest]
    size = nest.sizes[last]
    whole = size // _TRANSPOSE_BLOCK
    loops = nest.loops()
    others = [loop for loop in loops[:last] if loop.source != across]
    blocks = [Loop(whole, last, _TRANSPOSE_BLOCK), loops[across], Loop(_TRANSPOSE_BLOCK, last)]
    rest = [nest.part(last, whole * _TRANSPOSE_BLOCK, size)] if size % _TRANSPOSE_BLOCK else []
    return [nest.with_loops(others + blocks, 0), *rest]


def _transposed_loop(nest: Nest) -> int | None:
    """A loop other than the last along which a large access is contiguous."""
    for node in nest.loads + nest.stores:
        access: Access = node.detail
        if (
            1 in access.strides[:-1]
            and access.strides[-1] > 4
            and not node.args[node.op == "store" :]
        ):
            return access.strides.index(1)
    return None


def tile(nest: Nest, machine: Machine) -> Tiling:
    widest = max(max(node.dtype.itemsize for node in nest.nodes if _is_data(node.op)), 1)
    floats = any(node.dtype.is_floating_point for node in nest.nodes)
    if floats and not any(n.dtype.is_floating_point and n.dtype.itemsize == 8 for n in nest.nodes):
        widest = 4
    native = machine.vector_bytes // widest
    # Several registers at a time hide latency. A long body does that by itself, and compiles faster.
    rows = zip(nest.nodes, nest.varying(), strict=True)
    work = sum(costs.work(node.op) for node, mask in rows if mask >> max(len(nest.sizes) - 1, 0))
    lanes = min(native * (4 if work <= 8 else 2 if work <= 96 else 1), 64)

    count = len(nest.sizes)
    widths = [1] * count
    across = None if nest.inner else _transposed_loop(nest)
    if across is not None:
        side = min(native, 8)
        if min(nest.sizes[across], nest.sizes[-1]) >= side:
            widths[across] = widths[-1] = side
        else:
            _fill(
                widths, nest.sizes, sorted([across, count - 1], key=nest.sizes.__getitem__), lanes
            )
    elif nest.inner and splitting.reduces_columns(nest):
        order = [*reversed(range(nest.outer))]
        if nest.rows < native:
            order.append(count - 1)
        _fill(widths, nest.sizes, order, max(lanes, 2 * native), native)
    else:
        _fill(widths, nest.sizes, [*reversed(range(count))], lanes, native)
    return Tiling(nest, tuple(widths), _shared_loop(nest, widths))


def _is_data(op: str) -> bool:
    return op not in ("scalar", "number")


def _fill(widths: list[int], sizes: Shape, order: list[int], lanes: int, enough: int = 0) -> None:
    """Give lanes to the first loop, and to the next if that leaves a register mostly empty."""
    if not order:
        return
    first = order[0]
    if sizes[first] >= lanes:
        widths[first] = lanes
        return
    widths[first] = sizes[first]
    if len(order) > 1 and sizes[first] < (enough or lanes):
        wish = 1 << max(lanes // sizes[first], enough or 1).bit_length() - 1
        while wish * sizes[first] > 64:
            wish //= 2
        widths[order[1]] = min(wish, sizes[order[1]])


def _shared_loop(nest: Nest, widths: list[int]) -> int | None:
    if total_work(nest) < 2 * _THREAD_WORK:
        return None
    trips = {k: -(-nest.sizes[k] // widths[k]) for k in range(nest.outer)}
    # Threads that share the last loop would each touch a short stretch of every line of it.
    if not nest.inner and len(trips) > 1 and nest.sizes[-1] < 4096 and max(nest.sizes[:-1]) > 1:
        del trips[nest.outer - 1]
    loop = next((k for k, n in trips.items() if n >= _MANY_TRIPS), None)
    if loop is None and trips:
        loop = max(trips, key=trips.__getitem__)
    return loop if loop is not None and trips[loop] > 1 else None
