"""Generates `c = start + a @ b` in float32, for any sizes and over a batch.

A task is a block of the result. For each stretch of the inner axis it packs its rows of `a`, which
then stay in the second-level cache, and one panel of `b` at a time, which stays in the first.
Nothing is kept between calls. The order of the sums does not depend on the number of threads.
"""

from typing import NamedTuple

from thunder_compiler.executors.llvm.library.linalg.microkernel import (
    LINE,
    STEP,
    Geometry,
    tile_functions,
)
from thunder_compiler.executors.llvm.library.linalg.packing import Layout, gatherer, packer
from thunder_compiler.executors.llvm.library.linalg.writer import Address, Index, Module, Writer

DEPTH = 256  # of a packed block
HEIGHT = 264  # the most rows in a task


class Plan(NamedTuple):
    """Sizes and strides in elements. `a_step` and `b_step` are the strides along k."""

    m: int
    n: int
    k: int
    a_batch: int
    a_row: int
    a_step: int
    b_batch: int
    b_column: int
    b_step: int
    has_start: int
    start_batch: int
    start_row: int
    task_height: int
    task_width: int
    tasks_down: int
    tasks_across: int
    tasks: int


def generate(geometry: Geometry, a_layout: Layout, b_layout: Layout) -> Module:
    """`work(begin, end, slots)` runs some tasks.

    After the launcher's own, the slots have the addresses of a `Plan`, `a`, `b`, `c` and `start`.
    """
    module, tabled = Module(), b_layout is Layout.TABLED
    group = STEP if a_layout is Layout.ALONG_K else 1
    pack_a = packer(module, "pack_a", geometry.rows, group, a_layout)
    pack_b = (
        gatherer(module, geometry.width)
        if tabled
        else packer(module, "pack_b", geometry.width, 1, b_layout)
    )
    panel = _panel(module, geometry, group, b_layout)
    w = Writer(module, "work", "iip")
    begin, end, slots = w.arguments
    _, plan, a, b, c, start = slots.integers(6)
    p = plan.as_address().record(Plan)
    packed_a, packed_b = w.scratch(HEIGHT * DEPTH), w.scratch(DEPTH * geometry.width)
    nothing = w.zeros(geometry.width)
    with w.each(begin, end) as task:
        left = task % p.tasks_across * p.task_width
        top = task // p.tasks_across % p.tasks_down * p.task_height
        batch = task // p.tasks_across // p.tasks_down
        height = (p.m - top).at_most(p.task_height)
        with w.each(0, p.k, DEPTH) as k:
            depth = (p.k - k).at_most(DEPTH)
            rows = a.as_address() + (batch * p.a_batch + top * p.a_row + k * p.a_step)
            w.run(pack_a, packed_a, DEPTH, rows, p.a_row, p.a_step, height, depth)
            with w.each(left, (left + p.task_width).at_most(p.n), geometry.width) as n:
                width = (p.n - n).at_most(geometry.width)
                columns = b.as_address() + (batch * p.b_batch + n * p.b_column + k * p.b_step)
                steps: tuple[Address | Index, ...] = (p.b_column, p.b_step)
                if tabled:
                    tables = plan.as_address() + 2 * len(Plan._fields)
                    steps = (tables + 2 * (p.k + n), tables + 2 * k)
                w.run(pack_b, packed_b, DEPTH, columns, *steps, width, depth)
                out = c.as_address() + ((batch * p.m + top) * p.n + n)
                given = start.as_address() + (batch * p.start_batch + top * p.start_row + n)
                first = (k < 1).select((p.has_start < 1).select(nothing, given), out)
                stride = (k < 1).select(p.start_row, p.n)
                ahead = columns + p.b_column * geometry.width
                apart = p.b_column if b_layout is Layout.ALONG_K else p.b_step
                sizes = (height, width, depth)
                w.run(panel, packed_a, packed_b, *sizes, out, p.n, first, stride, ahead, apart)
    w.finish()
    return module


def _panel(module: Module, geometry: Geometry, group: int, b_layout: Layout) -> Address:
    """Multiplies all the packed rows with one panel, and meanwhile fetches the next panel."""
    tile = tile_functions(module, geometry, group)
    w = Writer(module, "panel", "ppiiipipipi")
    a, b, height, width, depth, c, c_stride, start, start_stride, ahead, ahead_stride = w.arguments
    spare, nothing = w.scratch(geometry.rows * geometry.width), w.zeros(geometry.width)
    lines = depth * (0 if b_layout is Layout.TABLED else geometry.width // LINE)
    share = (lines * geometry.rows // height + 1).at_most(32)
    with w.each(0, height, geometry.rows) as i:
        first = i // geometry.rows * share
        with w.each(first, (first + share).at_most(lines)) as line:
            if b_layout is Layout.ALONG_K:
                offset = line % geometry.width * ahead_stride + line // geometry.width * LINE
            else:
                across = geometry.width // LINE
                offset = line // across * ahead_stride + line % across * LINE + (LINE - 1)
            (ahead + offset).prefetch(locality=2)
        rows = (height - i).at_most(geometry.rows)
        operands = (a + i * DEPTH, b, depth)
        out, before = c + i * c_stride, start + i * start_stride
        whole = (width >= geometry.width) & (rows % geometry.third < 1)
        with w.when(whole):
            w.run(tile(rows), *operands, out, c_stride, before, start_stride)
        with w.when(~whole):
            w.run(tile(rows), *operands, spare, geometry.width, nothing, 0)
            with w.each(0, rows) as row, w.each(0, width) as j:
                product = (spare + (row * geometry.width + j)).load()
                total = product + (before + (row * start_stride + j)).load()
                (out + (row * c_stride + j)).store(total)
    return w.finish()
