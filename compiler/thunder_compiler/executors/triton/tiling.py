"""Cuts a loop nest into the tiles that Triton's programs work on."""

import math
from dataclasses import dataclass

from thunder_compiler.fusion.nests import Access, Nest, Node

_WARP = 32
_VECTOR_BYTES = 16  # the widest load
_LINE_BYTES = 128  # what a warp reads in one transaction
_PROGRAMS_PER_PROCESSOR = 4  # enough to hide the latency of memory
_LONGEST_HELD_ROW = 16384  # 32 registers for each live value, in each of 512 threads
_ROW_STEP = 4096
_TILE = 2048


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

    @property
    def is_ragged(self) -> bool:
        return self.extent % self.block != 0


@dataclass(frozen=True)
class Tiling:
    """One axis or two. If the nest has a row, that is the second, and each program covers it."""

    axes: tuple[Axis, ...]
    has_row: bool
    warps: int

    @property
    def programs(self) -> int:
        return math.prod(axis.blocks for axis in self.axes[: 1 if self.has_row else 2])

    @property
    def is_looped(self) -> bool:
        return self.has_row and self.axes[1].blocks > 1


def tile(nest: Nest, processors: int) -> Tiling:
    axes: tuple[Axis, ...]
    wanted = processors * _PROGRAMS_PER_PROCESSOR
    if nest.inner:
        rows, length = _column_blocks(nest) if _is_columnar(nest) else _row_blocks(nest, wanted)
        axes = (_axis("x", nest, 0, nest.outer, rows), _axis("r", nest, nest.outer, None, length))
        return Tiling(axes, True, _warps(nest, axes[0].block * axes[1].block))
    if cut := _transposition(nest):
        last = min(64, _power_of_two(math.prod(nest.sizes[cut:])))
        first = min(_TILE // last, _power_of_two(math.prod(nest.sizes[:cut])))
        axes = (_axis("x", nest, 0, cut, first), _axis("y", nest, cut, None, _TILE // first))
        return Tiling(axes, False, _warps(nest, axes[0].block * axes[1].block))
    block = 4 * _WARP * max(8, _vector(nest))
    while block > 4 * _WARP and nest.rows < block * processors:
        block //= 2
    axes = (_axis("x", nest, 0, None, block),)
    if _repeats_along_last_loop(nest):
        last = math.gcd(block, nest.sizes[-1])
        axes = (_axis("x", nest, 0, -1, block // last), _axis("y", nest, -1, None, last))
    return Tiling(axes, False, max(1, min(4, _power_of_two(nest.rows) // _WARP)))


def chunk_for(nest: Nest, processors: int) -> int | None:
    """The length of the pieces to reduce separately, if whole rows would leave the GPU idle."""
    tiling = tile(nest, processors)
    if not tiling.is_looped or tiling.programs >= 2 * processors:
        return None
    row = tiling.axes[1]
    pieces = min(processors * _PROGRAMS_PER_PROCESSOR // tiling.programs, row.blocks // 2)
    return row.block * -(-row.blocks // pieces) if pieces >= 4 else None


def _axis(name: str, nest: Nest, start: int, stop: int | None, block: int) -> Axis:
    loops = range(len(nest.sizes))[start:stop]
    extent = math.prod(nest.sizes[start:stop])
    return Axis(name, loops, extent, min(block, _power_of_two(extent)))


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _large(nest: Nest) -> list[Node]:
    """The loads and stores that move most of the data."""
    moves = nest.loads + nest.stores
    most = max(node.detail.count(nest.sizes) for node in moves) if moves else 0
    return [node for node in moves if 2 * node.detail.count(nest.sizes) > most]


def _fastest(access: Access) -> int | None:
    """The loop that takes the smallest steps through memory."""
    moving = [k for k, stride in enumerate(access.strides) if stride]
    return min(moving, key=lambda k: abs(access.strides[k]), default=None)


def _vector(nest: Nest) -> int:
    """How many elements a thread needs for its widest loads. Masks are too small to count."""
    return _VECTOR_BYTES // max(2, min([node.dtype.itemsize for node in _large(nest)], default=4))


def _warps(nest: Nest, elements: int) -> int:
    per_thread = max(_vector(nest), 16 if elements > _TILE else 8 if elements > 512 else 4)
    return max(1, min(16, elements // (_WARP * per_thread)))


def _transposition(nest: Nest) -> int | None:
    """Where to cut the loops in two, if a large access runs along another loop than the last."""
    for node in _large(nest):
        loop = _fastest(node.detail)
        if loop is not None and loop < len(nest.sizes) - 1 and node.detail.strides[-1]:
            return loop + 1
    return None


def _repeats_along_last_loop(nest: Nest) -> bool:
    """Under one flat index, Triton would load a value that a row shares once for each element."""
    repeats = any(any(n.detail.strides) and not n.detail.strides[-1] for n in nest.loads)
    return repeats and nest.sizes[-1] % (2 * _WARP) == 0


def _is_columnar(nest: Nest) -> bool:
    """Whether neighbours in memory belong to different rows."""
    loops = [
        _fastest(node.detail) for node in _large(nest) if any(node.detail.strides[nest.outer :])
    ]
    return 2 * sum(loop is not None and loop < nest.outer for loop in loops) > len(loops)


def _column_blocks(nest: Nest) -> tuple[int, int]:
    length = _power_of_two(nest.row_length)
    line = _LINE_BYTES * _vector(nest) // _VECTOR_BYTES
    rows = min(max(line, _TILE // length), _power_of_two(nest.rows))
    return rows, _ROW_STEP // rows


def _row_blocks(nest: Nest, wanted: int) -> tuple[int, int]:
    """A row stays in registers if it fits. One that is read once gains nothing from being long."""
    length = _power_of_two(nest.row_length)
    phases, varying = nest.phases(), nest.varying()
    rereads = any(phase and mask >> nest.outer for phase, mask in zip(phases, varying, strict=True))
    widest = max(node.dtype.itemsize for node in _large(nest))
    inputs = sum(node.op == "load" for node in _large(nest))
    longest = _LONGEST_HELD_ROW // (2 if inputs > 2 or widest > 4 else 1)
    if length > (longest if rereads else _ROW_STEP):
        return 1, _ROW_STEP
    rows = max(1, _TILE // length)
    while rows > 1 and rows * length > 4 * _WARP and nest.rows < rows * wanted:
        rows //= 2
    return rows, length
