"""Copies operands into the order in which a tile reads them."""

import enum

from thunder_compiler.executors.llvm.library.linalg.microkernel import LINE, STEP
from thunder_compiler.executors.llvm.library.linalg.writer import (
    Address,
    Index,
    Module,
    Writer,
    elements,
    quartets,
    transposed,
)


class Layout(enum.Enum):
    """How an operand lies in memory."""

    ALONG_K = enum.auto()
    ACROSS_K = enum.auto()
    # Only `b`: the plan is followed by the offset of each row, and then of each column. This reads
    # the windows of a convolution from its input.
    TABLED = enum.auto()


def packer(module: Module, name: str, width: int, group: int, layout: Layout) -> Address:
    """Copies `count` lines of `depth` elements into panels of `width` lines, padded with zeros.

    A panel takes `width * pitch` floats.
    """
    w = Writer(module, name, "pipiiii")
    packed, pitch, source, across, along, count, depth = w.arguments
    whole, even = count // width * width, depth // STEP * STEP
    if layout is Layout.ALONG_K:
        with w.each(0, whole, width) as i:
            _pack_lines(w, packed + i * pitch, source + i * across, across, even, width, group)
    else:
        with w.each(0, even) as k, w.each(0, whole, width) as i:
            line = source + (k * along + i)
            if width < LINE:
                (line + along * 4).prefetch()
            (packed + (i * pitch + k * width)).store(line.load(width))
    with w.each(0, count, width) as i:
        lines, first = (count - i).at_most(width), (i < whole).select(even, 0)
        panel = packed + i * pitch
        with w.each(first, depth, STEP) as k:
            (panel + k * width).store(w.number(0, STEP * width))
        with w.each(0, lines) as j, w.each(first, depth) as k:
            element = (source + ((i + j) * across + k * along)).load()
            (panel + ((k // group * width + j) * group + k % group)).store(element)
    return w.finish()


def _pack_lines(
    w: Writer, panel: Address, source: Address, across: Index, depth: Index, width: int, group: int
) -> None:
    if group == STEP:
        lines = [source + across * j for j in range(width)]
        with w.each(0, depth, STEP) as k:
            for j in range(0, width, 2):
                (panel + k * width + j * STEP).store(
                    quartets([line + k for line in lines[j : j + 2]])
                )
        return
    with w.each(0, width, 8) as first:
        lines = [source + across * (first + row) for row in range(8)]
        with w.each(0, depth, STEP) as k:
            rows = [quartets([line + k for line in lines[row::4]]) for row in range(4)]
            for u, column in enumerate(transposed(rows)):
                (panel + (k * width + first) + u * width).store(column)


def gatherer(module: Module, width: int) -> Address:
    """Packs one panel from the elements at `source + rows[k] + columns[j]`."""
    w = Writer(module, "gather_b", "pipppii")
    packed, _, source, columns, rows, _, depth = w.arguments
    with w.each(0, width, 8) as j:
        offsets = (columns + 2 * j).integers(8)  # the table is padded to whole panels
        with w.each(0, depth) as k:
            (row,) = (rows + 2 * k).integers(1)
            line = source + row
            values = elements([line + offset for offset in offsets])
            (line + offsets[-1] + 2 * LINE).prefetch()
            (packed + (k * width + j)).store(values)
    with w.each(depth, (depth + STEP - 1) // STEP * STEP) as k:
        (packed + k * width).store(w.number(0, width))
    return w.finish()
