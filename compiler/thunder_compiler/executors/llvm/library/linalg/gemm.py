"""Generates `c = start + a @ b` in float32, for any sizes and over a batch.

A task is a block of the result. For each stretch of the inner axis it packs its rows of `a`, which
then stay in the second-level cache, and one panel of `b` at a time, which stays in the first.
Nothing is kept between calls. The order of the sums does not depend on the number of threads.
"""

from typing import NamedTuple

from thunder_compiler.executors.llvm.builder import Function, Index, Module, Pointer
from thunder_compiler.executors.llvm.library.linalg.idioms import zeros_on_stack
from thunder_compiler.executors.llvm.library.linalg.microkernel import (
    LINE,
    STEP,
    Geometry,
    tile_functions,
)
from thunder_compiler.executors.llvm.library.linalg.packing import Layout, gatherer, packer

DEPTH = 256  # of a packed block
HEIGHT = 264  # the most rows in a task


class Plan(NamedTuple):
    """Sizes and strides count elements. `a_step` and `b_step` are the strides along k."""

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
    code = Function(module, "work", "i64 i64 i64*")
    begin, end, slots = code.arguments
    _, plan, a, b, c, start = slots.read_many(6, "float*")
    p = plan.record(Plan)
    packed_a = code.stack("float", HEIGHT * DEPTH)
    packed_b = code.stack("float", DEPTH * geometry.width)
    nothing = zeros_on_stack(code, geometry.width)
    with code.loop(begin, end) as task:
        left = task % p.tasks_across * p.task_width
        top = task // p.tasks_across % p.tasks_down * p.task_height
        batch = task // p.tasks_across // p.tasks_down
        height = (p.m - top).at_most(p.task_height)
        with code.loop(0, p.k, DEPTH) as k:
            depth = (p.k - k).at_most(DEPTH)
            rows = a + (batch * p.a_batch + top * p.a_row + k * p.a_step)
            code.run(pack_a, packed_a, DEPTH, rows, p.a_row, p.a_step, height, depth)
            with code.loop(left, (left + p.task_width).at_most(p.n), geometry.width) as n:
                width = (p.n - n).at_most(geometry.width)
                columns = b + (batch * p.b_batch + n * p.b_column + k * p.b_step)
                steps: tuple[Pointer | Index, ...] = (p.b_column, p.b_step)
                if tabled:
                    tables = plan.to("i64") + len(Plan._fields)
                    steps = (tables + (p.k + n), tables + k)
                code.run(pack_b, packed_b, DEPTH, columns, *steps, width, depth)
                out = c + ((batch * p.m + top) * p.n + n)
                given = start + (batch * p.start_batch + top * p.start_row + n)
                first = (k < 1).select((p.has_start < 1).select(nothing, given), out)
                stride = (k < 1).select(p.start_row, p.n)
                ahead = columns + p.b_column * geometry.width
                apart = p.b_column if b_layout is Layout.ALONG_K else p.b_step
                sizes = (height, width, depth)
                code.run(panel, packed_a, packed_b, *sizes, out, p.n, first, stride, ahead, apart)
    code.finish()
    return module


def _panel(module: Module, geometry: Geometry, group: int, b_layout: Layout) -> Pointer:
    """Multiplies all the packed rows with one panel, and meanwhile fetches the next panel."""
    tile = tile_functions(module, geometry, group)
    code = Function(module, "panel", "float* float* i64 i64 i64 float* i64 float* i64 float* i64")
    a, b, height, width, depth = code.arguments[:5]
    c, c_stride, start, start_stride, ahead, ahead_stride = code.arguments[5:]
    spare = code.stack("float", geometry.rows * geometry.width)
    nothing = zeros_on_stack(code, geometry.width)
    lines = depth * (0 if b_layout is Layout.TABLED else geometry.width // LINE)
    share = (lines * geometry.rows // height + 1).at_most(32)
    with code.loop(0, height, geometry.rows) as i:
        first = i // geometry.rows * share
        with code.loop(first, (first + share).at_most(lines)) as line:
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
        with code.when(whole):
            code.run(tile(rows), *operands, out, c_stride, before, start_stride)
        with code.when(~whole):
            code.run(tile(rows), *operands, spare, geometry.width, nothing, 0)
            with code.loop(0, rows) as row, code.loop(0, width) as j:
                product = (spare + (row * geometry.width + j)).load()
                total = product + (before + (row * start_stride + j)).load()
                (out + (row * c_stride + j)).store(total)
    return code.finish()
