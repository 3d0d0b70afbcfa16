"""Cuts a loop nest into the tiles that Triton's programs work on."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from thunder_compiler.executors.triton.sweeps import Sweeps
from thunder_compiler.fusion.nests import Access, Nest, Node

# A node that only Triton's nests have: the sum of its operand over all the rows of one program.
# Only a store reads it, and that adds a row's length to its address for each program before.
COLUMN_SUM = "column_sum"

_WARP = 32
_VECTOR_BYTES = 16  # the widest load
_LINE_BYTES = 128  # what a warp reads in one transaction
_SECTOR_BYTES = 32  # the least that is read from memory
_PROGRAMS_PER_PROCESSOR = 4  # enough to hide the latency of memory
_LONGEST_HELD_ROW = 16384  # 32 registers for each live value, in each of 512 threads
_ROW_STEP = 4096
_TILE = 2048
_SMALL = 1 << 20  # elements; the time of a smaller kernel is mostly that of its longest program
_UNCACHED = 1 << 23  # elements; a second sweep over more of them goes to memory again
_STEPS_WORTH_LAUNCHES = 32  # in one program, each of which waits for memory
_SHORTEST_PEELED_ROW = 128
_SHORTEST_PEELED_RUN = 512  # in a nest without a row


@dataclass(frozen=True)
class Axis:
    """Neighbouring loops under one flat index, of which a program takes `block` values at once."""

    name: str
    loops: range
    extent: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.extent // self.block)


@dataclass(frozen=True)
class Peel:
    """The ends of the last axis are done apart, so that the middle is whole, aligned vectors.

    The middle starts where `lead` reaches a multiple of the vector's length, which may differ
    from row to row. The axis's `extent` is then the most that the middle can have.
    """

    lead: Access
    length: int  # of the whole axis
    aligned: frozenset[Access]  # those that are aligned wherever `lead` is
    has_head: bool  # whether the middle may start after the first element


@dataclass(frozen=True)
class Tiling:
    """One axis or two. If the nest has a row, that is the second, and each program covers it."""

    axes: tuple[Axis, ...]
    has_row: bool
    warps: int
    vector: int  # how many neighbours along the last axis one thread has
    peel: Peel | None = None
    turns: int = 1  # how many blocks of rows a program takes, one after the other

    @property
    def programs(self) -> int:
        if self.has_row:
            return -(-self.axes[0].blocks // self.turns)
        return math.prod(axis.blocks for axis in self.axes)

    @property
    def end_lanes(self) -> int:
        """Returns the tile width for the peeled ends, of which two vectors' worth are in use.

        Triton lays out a tile with fewer elements than threads like the middle, a vector to each
        thread. Gaps between the lanes in use then leave a thread only one of them to compute.
        """
        rows = self.axes[0].block if len(self.axes) == 2 else 1
        return max(2 * self.vector, min(2 * self.vector**2, self.warps * _WARP // rows // 2))

    @property
    def is_looped(self) -> bool:
        return self.has_row and self.axes[1].blocks > 1


def tile(nest: Nest, processors: int, sums_columns: bool = False) -> Tiling:
    """Tiles a nest. With `sums_columns` it is tiled as if it had a `COLUMN_SUM` in it."""
    if sums_columns or any(node.op == COLUMN_SUM for node in nest.nodes):
        return _rows_in_turns(nest, processors)
    if nest.inner:
        return _columns(nest, processors) if _is_columnar(nest) else _rows(nest, processors)
    if cut := _transposition(nest):
        last = min(64, _power_of_two(math.prod(nest.sizes[cut:])))
        first = min(_TILE // last, _power_of_two(math.prod(nest.sizes[:cut])))
        axes = (_axis("x", nest, 0, cut, first), _axis("y", nest, cut, None, _TILE // first))
        return Tiling(axes, False, _warps(nest, axes[0].block * axes[1].block), 1)
    return _pointwise(nest, processors)


def chunk_for(nest: Nest, processors: int) -> int | None:
    """Returns the length of the pieces to reduce separately, if that is faster than whole rows."""
    tiling = tile(nest, processors)
    if not tiling.is_looped or not any(nest.phases()):
        return None
    row, size, sweeps = tiling.axes[1], nest.rows * nest.row_length, Sweeps(nest, with_moments=True)
    wanted = processors * _PROGRAMS_PER_PROCESSOR
    pieces = min(wanted // tiling.programs, row.blocks // 2)
    is_slow = size > _SMALL or row.blocks * Sweeps(nest).count >= _STEPS_WORTH_LAUNCHES
    fewest = 2 if size >= _UNCACHED else 4
    is_idle = is_slow and tiling.programs < 2 * processors and pieces >= fewest
    if size >= _UNCACHED:  # With several waves of programs, it matters little if the last is thin.
        pieces = max(pieces, min(4 * wanted // tiling.programs, row.blocks // 4))
    chunk = row.block * -(-row.blocks // max(pieces, 1))
    if sweeps.has_moments:  # A chunk is swept twice, so it must stay in registers or in the cache.
        chunk = min(chunk, 8 * row.block if _is_columnar(nest) else _LONGEST_HELD_ROW // 2)
        return chunk if is_idle or (size >= _UNCACHED and 4 * chunk <= nest.row_length) else None
    return chunk if is_idle else None


def group_for(nest: Nest) -> int | None:
    """Picks the length of a new last loop, along which a thread loads shared values only once."""
    if nest.inner or _transposition(nest) or not _repeats_along_last_loop(nest):
        return None
    last = nest.sizes[-1]
    group = math.gcd(last, _vector(nest))
    return group if 4 <= group < last and last % (2 * _WARP) else None


def can_sum_columns(nest: Nest) -> bool:
    """Tells whether rows fit in registers beside the sums, and far outnumber the partial sums."""
    return nest.rows >= 64 and 2 * _WARP <= nest.row_length <= _LONGEST_HELD_ROW // 2


def _pointwise(nest: Nest, processors: int) -> Tiling:
    vector = _vector(nest)
    block = 4 * _WARP * max(8, vector)
    while block > 4 * _WARP and nest.rows < block * processors:
        block //= 2
    warps = max(1, min(4, _power_of_two(nest.rows) // _WARP))
    last = nest.sizes[-1] if _repeats_along_last_loop(nest) else 1
    if last % (2 * _WARP) == 0 or last in (4, 8):
        width = math.gcd(block, last)
    elif last >= _SHORTEST_PEELED_RUN:
        width = min(block, _power_of_two(last) // 8)  # at most a fifth of the lanes is idle
    else:
        flat, peel = _peeled(nest, _axis("x", nest, 0, None, block), 8 * _SHORTEST_PEELED_RUN)
        return Tiling((flat,), False, warps, vector, peel)
    y, peel = _peeled(nest, _axis("y", nest, -1, None, width), _SHORTEST_PEELED_RUN)
    return Tiling((_axis("x", nest, 0, -1, block // width), y), False, warps, vector, peel)


def _rows(nest: Nest, processors: int) -> Tiling:
    """Tiles by rows. A row stays in registers if it fits and is read more than once."""
    whole = _axis("r", nest, nest.outer, None, _power_of_two(nest.row_length))
    row, peel = _peeled(nest, whole, _SHORTEST_PEELED_ROW)
    widest = max([node.dtype.itemsize for node in _large(nest)], default=4)
    inputs = sum(node.op == "load" for node in _large(nest))
    longest = _LONGEST_HELD_ROW // (2 if inputs > 2 or widest > 4 else 1)
    rows = max(1, _TILE // row.block)
    if row.block > (longest if Sweeps(nest).count > 1 else _ROW_STEP):
        row = replace(row, block=_ROW_STEP)
    wanted = processors * _PROGRAMS_PER_PROCESSOR
    while rows > 1 and rows * row.block > 4 * _WARP and nest.rows < rows * wanted:
        rows //= 2
    x = _axis("x", nest, 0, nest.outer, rows)
    return Tiling((x, row), True, _warps(nest, x.block * row.block), _vector(nest), peel)


def _rows_in_turns(nest: Nest, processors: int) -> Tiling:
    """Tiles by rows, in only as many programs as run at once, as each leaves partial sums."""
    row = _axis("r", nest, nest.outer, None, _power_of_two(nest.row_length))
    x = _axis("x", nest, 0, nest.outer, max(1, _TILE // row.block))
    elements = x.block * row.block
    programs = processors * max(1, _PROGRAMS_PER_PROCESSOR * _TILE // elements)
    turns = max(-(-x.blocks // programs), 4 // x.block)
    warps = max(1, min(16, elements // (8 * _WARP)))
    return Tiling((x, row), True, warps, _vector(nest), turns=turns)


def _columns(nest: Nest, processors: int) -> Tiling:
    """Tiles by columns, a cache line wide. A small nest gets narrower tiles, for more programs."""
    length, vector = _power_of_two(nest.row_length), _vector(nest)
    line, sector = (size * vector // _VECTOR_BYTES for size in (_LINE_BYTES, _SECTOR_BYTES))
    if nest.rows * nest.row_length <= _SMALL:
        while line > sector and nest.rows < line * processors:
            line //= 2
    x = _axis("x", nest, 0, nest.outer, max(line, _TILE // length))
    row = _axis("r", nest, nest.outer, None, _ROW_STEP // x.block)
    return Tiling((x, row), True, _warps(nest, x.block * row.block), 1)


def _peeled(nest: Nest, axis: Axis, shortest: int) -> tuple[Axis, Peel | None]:
    """Peels an axis's unaligned ends, as Triton's loads are wide only where provably aligned."""
    vector, loops = _vector(nest), axis.loops
    dense = [math.prod(nest.sizes[k + 1 : loops.stop]) for k in loops]

    def misalignment(node: Node) -> tuple[int, ...] | None:
        _, offset, strides = node.detail
        if [strides[k] for k in loops] != dense or (node.op == "load" and node.args):
            return None
        return tuple(number % vector for number in (offset, *strides[: loops.start]))

    votes = Counter(filter(None, map(misalignment, _large(nest))))
    if not votes or axis.extent < shortest:
        return axis, None
    chosen = max(votes, key=lambda each: (votes[each], not any(each)))
    if not any(chosen) and axis.extent % vector == 0:
        return axis, None
    aligned = [node.detail for node in nest.loads + nest.stores if misalignment(node) == chosen]
    middle = axis.extent // vector * vector
    peel = Peel(aligned[0], axis.extent, frozenset(aligned), any(chosen))
    return replace(axis, extent=middle, block=min(axis.block, _power_of_two(middle))), peel


def _axis(name: str, nest: Nest, start: int, stop: int | None, block: int) -> Axis:
    loops = range(len(nest.sizes))[start:stop]
    extent = math.prod(nest.sizes[start:stop])
    return Axis(name, loops, extent, min(block, _power_of_two(extent)))


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _large(nest: Nest) -> list[Node]:
    """Lists the loads and stores that move most of the data."""
    moves = nest.loads + nest.stores
    most = max(node.detail.count(nest.sizes) for node in moves) if moves else 0
    return [node for node in moves if 2 * node.detail.count(nest.sizes) > most]


def _fastest(access: Access) -> int | None:
    """Returns the loop that takes the smallest steps through memory."""
    moving = [k for k, stride in enumerate(access.strides) if stride]
    return min(moving, key=lambda k: abs(access.strides[k]), default=None)


def _vector(nest: Nest) -> int:
    """Counts the elements that a thread needs for its widest loads. Masks do not count."""
    return _VECTOR_BYTES // max(2, min([node.dtype.itemsize for node in _large(nest)], default=4))


def _warps(nest: Nest, elements: int) -> int:
    per_thread = max(_vector(nest), 16 if elements > _TILE else 8 if elements > 512 else 4)
    return max(1, min(16, elements // (_WARP * per_thread)))


def _transposition(nest: Nest) -> int | None:
    """Finds where to cut the loops in two, if a large access runs along another than the last."""
    for node in _large(nest):
        loop = _fastest(node.detail)
        if loop is not None and loop < len(nest.sizes) - 1 and node.detail.strides[-1]:
            return loop + 1
    return None


def _repeats_along_last_loop(nest: Nest) -> bool:
    """Tells whether a load is constant along the last loop. A flat index would repeat that load."""
    return any(any(n.detail.strides) and not n.detail.strides[-1] for n in nest.loads)


def _is_columnar(nest: Nest) -> bool:
    """Tells whether neighbours in memory belong to different rows."""
    loops = [
        _fastest(node.detail) for node in _large(nest) if any(node.detail.strides[nest.outer :])
    ]
    return 2 * sum(loop is not None and loop < nest.outer for loop in loops) > len(loops)
