"""Copies operands into the order in which a tile reads them."""

import enum

from thunder_compiler.executors.llvm.builder import Function, Index, Module, Pointer, from_scalars
from thunder_compiler.executors.llvm.library.linalg.idioms import floats, quartets, transposed
from thunder_compiler.executors.llvm.library.linalg.microkernel import LINE, STEP


class Layout(enum.Enum):
    """A layout says how an operand lies in memory."""

    ALONG_K = enum.auto()
    ACROSS_K = enum.auto()
    # Only `b`: the plan is followed by the offset of each row, and then of each column. This reads
    # the windows of a convolution from its input.
    TABLED = enum.auto()


def packer(module: Module, name: str, width: int, group: int, layout: Layout) -> Pointer:
    """Copies `count` lines of `depth` elements into panels of `width` lines, padded with zeros.

    A panel takes `width * pitch` floats.
    """
    code = Function(module, name, "float* i64 float* i64 i64 i64 i64")
    packed, pitch, source, across, along, count, depth = code.arguments
    whole, even = count // width * width, depth // STEP * STEP
    if layout is Layout.ALONG_K:
        with code.loop(0, whole, width) as i:
            _pack_lines(code, packed + i * pitch, source + i * across, across, even, width, group)
    else:
        with code.loop(0, even) as k, code.loop(0, whole, width) as i:
            line = source + (k * along + i)
            if width < LINE:
                (line + along * 4).prefetch()
            (packed + (i * pitch + k * width)).store(line.load(width))
    with code.loop(0, count, width) as i:
        lines, first = (count - i).at_most(width), (i < whole).select(even, 0)
        panel = packed + i * pitch
        with code.loop(first, depth, STEP) as k:
            (panel + k * width).store(floats(code, 0, STEP * width))
        with code.loop(0, lines) as j, code.loop(first, depth) as k:
            element = (source + ((i + j) * across + k * along)).load()
            (panel + ((k // group * width + j) * group + k % group)).store(element)
    return code.finish()


def _pack_lines(
    code: Function,
    panel: Pointer,
    source: Pointer,
    across: Index,
    depth: Index,
    width: int,
    group: int,
) -> None:
    if group == STEP:
        lines = [source + across * j for j in range(width)]
        with code.loop(0, depth, STEP) as k:
            for j in range(0, width, 2):
                (panel + k * width + j * STEP).store(
                    quartets([line + k for line in lines[j : j + 2]])
                )
        return
    with code.loop(0, width, 8) as first:
        lines = [source + across * (first + row) for row in range(8)]
        with code.loop(0, depth, STEP) as k:
            rows = [quartets([line + k for line in lines[row::4]]) for row in range(4)]
            for u, column in enumerate(transposed(rows)):
                (panel + (k * width + first) + u * width).store(column)


def gatherer(module: Module, width: int) -> Pointer:
    """Packs one panel from the elements at `source + rows[k] + columns[j]`."""
    code = Function(module, "gather_b", "float* i64 float* i64* i64* i64 i64")
    packed, _, source, columns, rows, _, depth = code.arguments
    with code.loop(0, width, 8) as j:
        offsets = (columns + j).read_many(8)  # the table is padded to whole panels
        with code.loop(0, depth) as k:
            line = source + (rows + k).read()
            places = [line + offset for offset in offsets]
            values = from_scalars([place.read() for place in places], 8)
            (line + offsets[-1] + 2 * LINE).prefetch()
            (packed + (k * width + j)).store(values)
    with code.loop(depth, (depth + STEP - 1) // STEP * STEP) as k:
        (packed + k * width).store(floats(code, 0, width))
    return code.finish()
