"""The GEMM microkernel computes one tile of the result, which it holds in registers."""

from collections.abc import Callable
from typing import NamedTuple

from thunder_compiler.executors.llvm.builder import Function, Index, Module, Pointer, broadcast
from thunder_compiler.executors.llvm.library.linalg.idioms import floats

STEP = 4  # the depth of a packed panel is a multiple of this
LINE = 16  # floats in a cache line


class Geometry(NamedTuple):
    """A tile has `rows` rows of two vectors, which fills three quarters of the registers."""

    lanes: int
    rows: int

    @property
    def width(self) -> int:
        return 2 * self.lanes

    @property
    def third(self) -> int:
        """The last tile may have a third or two thirds of the rows."""
        return self.rows // 3


def tile_functions(module: Module, geometry: Geometry, group: int) -> Callable[[Index], Pointer]:
    """Gives a function that picks the shortest tile function for a number of rows that are left.

    Each is `tile(a, b, depth, c, c_stride, start, start_stride)`, for `c = start + a @ b`. The
    panels are packed: `a` as [depth / group][rows][group], and `b` as [depth][width].
    """
    heights = [geometry.third * n for n in (1, 2, 3)]
    short, middle, tall = (tile_function(module, geometry, group, height) for height in heights)

    def pick(left: Index) -> Pointer:
        longer = (left < heights[1] + 1).select(middle, tall)
        return (left < heights[0] + 1).select(short, longer)

    return pick


def tile_function(module: Module, geometry: Geometry, group: int, height: int) -> Pointer:
    """A `group` larger than `STEP` is no less than the depth: `a` is then plain rows."""
    code = Function(module, f"tile_{group}_{height}", "float* float* i64 float* i64 float* i64")
    a, b, depth, c, c_stride, start, start_stride = code.arguments
    lanes, rows = geometry
    for i in range(height):
        for column in range(0, geometry.width + 1, LINE):
            (c + c_stride * i + min(column, geometry.width - 1)).prefetch()
    sums = [floats(code, 0, lanes)] * (2 * height)
    with code.loop(0, depth, STEP, sums) as k:
        left, right = a + (k if group > STEP else k * rows), b + k * geometry.width
        for u in range(STEP):
            vectors = [(right + (2 * u + j) * lanes).load(lanes) for j in range(2)]
            for i in range(height):
                offset = (u // group * rows + i) * group + u % group
                factor = broadcast((left + offset).read(), lanes)
                for j in range(2):
                    sums[2 * i + j] = factor.mad(vectors[j], sums[2 * i + j])
    for i in range(height):
        for j in range(2):
            before = (start + start_stride * i + j * lanes).load(lanes)
            (c + c_stride * i + j * lanes).store(sums[2 * i + j] + before)
    return code.finish()
