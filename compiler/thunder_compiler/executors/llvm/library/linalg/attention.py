"""Generates attention and its gradient in float32, without the whole matrix of scores.

A unit of work is one panel of queries, which lie along the lanes, against all the keys of a head.
The softmax then needs no sums across lanes, and the scores come out packed for the next product.
Keys that the mask hides from the whole panel are skipped.
"""

import math
from typing import Any, NamedTuple

from thunder_compiler.executors.llvm.builder import (
    Condition,
    Function,
    Index,
    Module,
    Pointer,
    Vector,
    broadcast,
)
from thunder_compiler.executors.llvm.emit.vector_math import exp_of_nonpositive, log
from thunder_compiler.executors.llvm.library.linalg.idioms import (
    flag_if_nan,
    floats,
    quartets,
    transposed,
    zeros_on_stack,
)
from thunder_compiler.executors.llvm.library.linalg.microkernel import STEP, Geometry, tile_function
from thunder_compiler.executors.llvm.library.linalg.packing import Layout, packer

FORWARD = ("q", "k", "v", "mask", "out", "lse")
BACKWARD = (*FORWARD, "grad", "dq", "dk", "dv")
MATRICES, STRIPS = {False: 2, True: 5}, 7  # in each worker's scratch memory, forward and backward


class Options(NamedTuple):
    scale: float
    is_causal: bool
    has_mask: bool
    allows_empty_rows: bool  # a query that sees no key gives zeros, not NaN


class Plan(NamedTuple):
    """After the plan come the strides of each operand along the batch, the heads and the rows."""

    scale: int  # the bits of a float
    key_heads: int
    group: int  # the heads of queries for each head of keys
    queries: int
    keys: int
    depth: int  # a multiple of 8
    is_causal: int
    has_mask: int
    allows_empty_rows: int
    panels: int
    shares: int
    share: int  # the units that one worker must keep together
    workers: int
    key_pitch: int  # `keys` and `depth`, padded to whole tiles
    depth_pitch: int
    strip: int
    private_size: int


def generate(geometry: Geometry, backward: bool) -> Module:
    """`work(begin, end, slots)` runs the shares of some workers.

    The slots have a flag, and the addresses of a `Plan`, the operands and the scratch memory. The
    flag is set if anything is not finite, as skipping keys would then change the result.
    """
    module = Module()
    _Attention(module, geometry, backward).write()
    return module


class _Attention:
    def __init__(self, module: Module, geometry: Geometry, backward: bool) -> None:
        self.backward, self.rows, self.width = backward, geometry.rows, geometry.width
        self.pack_rows = packer(module, "pack_rows", self.rows, STEP, Layout.ALONG_K)
        self.pack_columns = packer(module, "pack_columns", self.rows, 1, Layout.ACROSS_K)
        self.pack_panel = packer(module, "pack_panel", self.width, 1, Layout.ALONG_K)
        groups = (1, STEP, self.width) if backward else (1, STEP)
        self.tiles = {group: tile_function(module, geometry, group, self.rows) for group in groups}
        if backward:
            self.pack_wide = packer(module, "pack_wide", self.width, 1, Layout.ACROSS_K)
        self.code = code = Function(module, "work", "i64 i64 i64*")
        self.begin, self.end, self.flag = code.arguments
        names = BACKWARD if backward else FORWARD
        _, plan, *operands, scratch = self.flag.read_many(len(names) + 3, "float*")
        self.p = p = plan.record(Plan)
        self.scale = broadcast(plan.read(), self.width)
        strides = (plan.to("i64") + len(Plan._fields)).read_many(3 * len(names))
        self.operands = dict(zip(names, operands, strict=True))
        self.strides = {name: strides[3 * i : 3 * i + 3] for i, name in enumerate(names)}
        own = scratch + self.begin * p.private_size
        self.strips = [own + p.strip * i for i in range(STRIPS)]
        size = p.key_pitch * p.depth_pitch
        self.matrices = [own + (p.strip * STRIPS + size * i) for i in range(MATRICES[backward])]
        self.nothing, self.spare = zeros_on_stack(code, self.width), code.stack("float", self.width)

    def write(self) -> None:
        code, p = self.code, self.p
        first, last = (n * p.shares // p.workers * p.share for n in (self.begin, self.end))
        units = p.group * p.panels
        with code.loop(first // units, (last + units - 1) // units) as pair:
            self.batch, self.key_head = pair // p.key_heads, pair % p.key_heads
            self._start_head()
            done = pair * units
            with code.loop((first - done).at_least(0), (last - done).at_most(units)) as unit:
                self.head = self.key_head * p.group + unit // p.panels
                self.query = unit % p.panels * self.width
                self.count = (p.queries - self.query).at_most(self.width)
                limit = self._scores()
                (self._backward if self.backward else self._forward)(limit)
            if self.backward:
                self._finish_head()
        code.finish()

    def _at(self, name: str) -> tuple[Pointer, Index]:
        """Gives the rows of an operand for the present head and panel, and their stride."""
        batch, head, row = self.strides[name]
        if name in ("k", "v", "dk", "dv"):
            return self.operands[name] + (self.batch * batch + self.key_head * head), row
        return self.operands[name] + (self.batch * batch + self.head * head + self.query * row), row

    def _start_head(self) -> None:
        code, p = self.code, self.p
        (k, k_row), (v, v_row) = self._at("k"), self._at("v")
        probe = [floats(code, 0, 8)]
        with code.loop(0, p.keys, 1, probe) as i, code.loop(0, p.depth, 8, probe) as j:
            both = (k + (i * k_row + j)).load(8) + (v + (i * v_row + j)).load(8)
            probe[0] += both - both
        flag_if_nan(self.flag, probe[0])
        code.run(self.pack_rows, self.matrices[0], p.depth, k, k_row, 1, p.keys, p.depth)
        x, row = (k, k_row) if self.backward else (v, v_row)
        code.run(self.pack_columns, self.matrices[1], p.key_pitch, x, 1, row, p.depth, p.keys)
        if self.backward:
            code.run(self.pack_rows, self.matrices[2], p.depth, v, v_row, 1, p.keys, p.depth)
            with code.loop(0, 2 * p.key_pitch * p.depth_pitch, self.width) as i:
                (self.matrices[3] + i).store(floats(code, 0, self.width))

    def _panel(self, name: str, strip: Pointer, depth: Index) -> None:
        self.code.run(self.pack_panel, strip, 0, *self._at(name), 1, self.count, depth)

    def _line(self, strip: Pointer, i: Index) -> Pointer:
        return strip + i * self.width

    def _load(self, strip: Pointer, i: Index) -> Vector:
        return self._line(strip, i).load(self.width)

    def _by_key(
        self, a: Pointer, b: Pointer, c: Pointer, limit: Index, adds: Condition | None = None
    ) -> None:
        """Computes `c[key][query]` from packed rows and a panel, added to `c` if `adds`."""
        code, p = self.code, self.p
        with code.loop(0, limit, self.rows) as i:
            out = self._line(c, i)
            start: tuple[Any, ...] = (self.nothing, 0)
            if adds is not None:
                start = (adds.select(out, self.nothing), adds.select(self.width, 0))
            code.run(self.tiles[STEP], a + i * p.depth, b, p.depth, out, self.width, *start)

    def _scores(self) -> Index:
        """Fills the first strip. Gives how many keys count."""
        code, p = self.code, self.p
        scores, q = self.strips[:2]
        self._panel("q", q, p.depth)
        self._rescale(q, self.scale)
        masked, hidden = p.has_mask >= 1, floats(code, -math.inf, self.width)
        limit = (p.is_causal >= 1).select((self.query + self.count).at_most(p.keys), p.keys)
        with code.when(masked):
            self._panel("mask", scores, limit)
        seen = [masked.select(0, limit)]
        with code.loop(0, masked.select(limit, 0), 1, seen) as i:
            shows = self._load(scores, i).differs(hidden).any()
            seen[0] = shows.select(i + 1, seen[0])
        (limit,) = seen
        self._by_key(self.matrices[0], q, scores, limit, masked)
        with code.loop((p.is_causal >= 1).select(self.query, limit), limit) as i:
            sees = (self.query - i).lane_mask(p.queries + self.width, self.width)
            self._line(scores, i).store(sees.select(self._load(scores, i), hidden))
        return limit

    def _rescale(self, strip: Pointer, factor: Vector) -> None:
        """Multiplies a strip by `factor`, and sets the flag if a product is not finite."""
        probe = [floats(self.code, 0, self.width)]
        with self.code.loop(0, self.p.depth, 1, probe) as i:
            scaled = self._load(strip, i) * factor
            self._line(strip, i).store(scaled)
            probe[0] += scaled - scaled
        flag_if_nan(self.flag, probe[0])

    def _pad(self, strip: Pointer, limit: Index) -> None:
        for i in range(self.rows):
            self._line(strip, limit + i).store(floats(self.code, 0, self.width))

    def _by_depth(self, weights: Pointer, limit: Index, factor: Vector, name: str) -> None:
        """Stores the weighted sums of the packed columns, times `factor`, as rows of an operand."""
        code, p, sums = self.code, self.p, self.strips[2]
        with code.loop(0, p.depth, self.rows) as i:
            a, out = self.matrices[1] + i * p.key_pitch, self._line(sums, i)
            code.run(self.tiles[1], a, weights, limit, out, self.width, self.nothing, 0)
        self._rescale(sums, factor)
        target, row = self._at(name)
        with code.loop(0, self.count, 4) as j, code.loop(0, p.depth, 8) as i:
            lines = [self._line(sums, i + n) + j for n in range(8)]
            for n, values in enumerate(transposed([quartets(lines[r::4]) for r in range(4)])):
                with code.when(j + n < self.count):
                    (target + ((j + n) * row + i)).store(values)

    def _forward(self, limit: Index) -> None:
        code, p, width = self.code, self.p, self.width
        scores, hidden = self.strips[0], floats(code, -math.inf, width)
        top, total = [hidden], [floats(code, 0, width)]
        with code.loop(0, limit, 1, top) as i:
            top[0] = top[0].at_least(self._load(scores, i))
        empty = top[0].equals(hidden)
        shift = empty.select(floats(code, 0, width), top[0])
        with code.loop(0, limit, 1, total) as i:
            weight = exp_of_nonpositive(self._load(scores, i) - shift)
            self._line(scores, i).store(weight)
            total[0] += weight
        self._pad(scores, limit)
        excused = (p.allows_empty_rows >= 1).select(floats(code, 1, width), floats(code, 0, width))
        divisor = empty.select(excused, total[0])
        self._by_depth(scores, limit, floats(code, 1, width) / divisor, "out")
        lse, row = self._at("lse")
        self.spare.store(shift + log(divisor))
        with code.loop(0, self.count) as j:
            (lse + j * row).store((self.spare + j).load())

    def _backward(self, limit: Index) -> None:
        code, p, width = self.code, self.p, self.width
        scores, _, _, grad, out, slopes, wide = self.strips
        self._panel("grad", grad, p.depth)
        self._panel("out", out, p.depth)
        mean = [floats(code, 0, width)]
        with code.loop(0, p.depth, 1, mean) as i:
            mean[0] = self._load(grad, i).mad(self._load(out, i), mean[0])
        lse, row = self._at("lse")
        self.spare.store(floats(code, 0, width))
        with code.loop(0, self.count) as j:
            (self.spare + j).store((lse + j * row).load())
        shift = self.spare.load(width)
        self._by_key(self.matrices[2], grad, slopes, limit)
        with code.loop(0, limit) as i:
            weight = exp_of_nonpositive(self._load(scores, i) - shift)
            self._line(scores, i).store(weight)
            slope = (self._load(slopes, i) - mean[0]) * self.scale
            self._line(slopes, i).store(weight * slope)
        self._pad(scores, limit)
        self._pad(slopes, limit)
        self._by_depth(slopes, limit, floats(code, 1, width), "dq")
        for name, weights, total in (
            ("q", slopes, self.matrices[3]),
            ("grad", scores, self.matrices[4]),
        ):
            x, row = self._at(name)
            code.run(self.pack_wide, wide, width, x, 1, row, p.depth, self.count)
            with code.loop(0, limit, self.rows) as i, code.loop(0, p.depth, width) as j:
                sums = (total + (i * p.depth_pitch + j), p.depth_pitch)
                a, b = self._line(weights, i), self._line(wide, j)
                code.run(self.tiles[width], a, b, self.count, *sums, *sums)

    def _finish_head(self) -> None:
        code, p = self.code, self.p
        for name, total in zip(("dk", "dv"), self.matrices[3:], strict=True):
            target, row = self._at(name)
            with code.loop(0, p.keys) as i, code.loop(0, p.depth, 8) as j:
                (target + (i * row + j)).store((total + (i * p.depth_pitch + j)).load(8))
