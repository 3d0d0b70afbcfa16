"""Renders a tiled nest as `void nest(i64 begin, i64 end, ptr slots)`.

`begin` and `end` select iterations of the shared loop. Slot 0 is set if a `require` fails, and each
of the others holds one operand: an address or a number. The nest names its operands by slot.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from thunder_compiler.executors.llvm import lanes, operations
from thunder_compiler.executors.llvm.machine import Machine
from thunder_compiler.executors.llvm.sweeps import Sweep, plan_sweeps
from thunder_compiler.executors.llvm.tiling import Tiling
from thunder_compiler.executors.llvm.vectors import Function, Vector
from thunder_compiler.fusion.nests import Access, Node
from thunder_compiler.ir import Shape

_STACK_BYTES = 1 << 18  # for what a sweep keeps; threads may have no more than twice that
_SHORT_SUM = 32  # more terms than this in one lane are added in double


class _Tile(NamedTuple):
    """Lanes in row-major order. `shape` has 1 for each loop along which nothing changes."""

    vector: Vector
    shape: Shape

    def spread(self, shape: Shape) -> Vector:
        if shape == self.shape:
            return self.vector
        return self.vector.shuffle(_offsets(shape, _lane_strides(self.shape)))


@dataclass
class _Scope:
    """The loops that have been entered, and what is known there."""

    counters: dict[int, str | int]
    widths: Shape
    values: dict[int, _Tile] = field(default_factory=dict)
    sums: dict[tuple[tuple[int, int], ...], str] = field(default_factory=dict)

    def entering(self, loop: int, counter: str | int, width: int) -> _Scope:
        widths = (*self.widths[:loop], width, *self.widths[loop + 1 :])
        return _Scope(self.counters | {loop: counter}, widths, dict(self.values), dict(self.sums))


Body = Callable[[_Scope, list[Vector]], list[Vector]]


def render(tiling: Tiling, machine: Machine) -> str:
    renderer = _Renderer(tiling, machine)
    renderer.run()
    return renderer.code.module("void @nest(i64 %begin, i64 %end, ptr %slots)")


def _offsets(shape: Shape, strides: Sequence[int]) -> list[int]:
    steps = [
        [k * stride for k in range(n)] for n, stride in zip(shape, strides, strict=True) if n > 1
    ]
    return [sum(point) for point in itertools.product(*steps)]


def _lane_strides(shape: Shape) -> list[int]:
    return [math.prod(shape[k + 1 :]) * (n > 1) for k, n in enumerate(shape)]


class _Renderer:
    def __init__(self, tiling: Tiling, machine: Machine) -> None:
        self.code = Function()
        self.tiling = tiling
        self.nest = nest = tiling.nest
        self.machine = machine
        self.varying = nest.varying()
        self.row_loops = range(nest.outer, len(nest.sizes))
        self.row_trips = math.prod(tiling.trips(k) for k in self.row_loops)
        self.row_lanes = self.row_trips * math.prod(tiling.widths)
        widest = max(4, *(node.dtype.itemsize for node in nest.nodes if node.op == "load"), 0)
        room = _STACK_BYTES // (self.row_lanes * widest) if self.row_trips > 1 else 0
        self.sweeps = plan_sweeps(nest, room)
        self.kept = {
            k: self.code.stack(self.row_lanes * max(nest.nodes[k].dtype.itemsize, 4))
            for sweep in self.sweeps
            for k in sweep.keeps
        }
        self.pointers: dict[int, str] = {}
        self.tidy = _tidy_nans(nest.nodes)

    def run(self) -> None:
        nest, code = self.nest, self.code
        for node in nest.loads + nest.stores:
            if node.detail.buffer not in self.pointers:
                place = self._slot(node.detail.buffer)
                self.pointers[node.detail.buffer] = code.let(f"load ptr, ptr {place}")
        whole = {k: 0 for k in range(len(nest.sizes)) if self.tiling.trips(k) == 1}
        phases = nest.phases()
        early = sorted({k for sweep in self.sweeps for k in sweep.computes if not phases[k]})
        scope = _Scope(dict(whole), self.tiling.widths)
        self._loops(range(nest.outer), scope, early, [], self._row)
        code.do("ret void")

    def _slot(self, number: int) -> str:
        return self.code.let(f"getelementptr i64, ptr %slots, i64 {number}")

    def _loops(
        self, loops: range, scope: _Scope, wanted: list[int], carried: list[Vector], body: Body
    ) -> list[Vector]:
        """Enter the loops. Each wanted node is computed as soon as all of its loops are entered."""
        loop = next((k for k in loops if k not in scope.counters), None)
        if loop is None:
            return body(scope, carried)
        self._compute(scope, wanted)

        def inside(counter: str | int, values: list[Vector], width: int) -> list[Vector]:
            return self._loops(loops, scope.entering(loop, counter, width), wanted, values, body)

        code, size, width = self.code, self.nest.sizes[loop], self.tiling.widths[loop]
        rest = size % width
        if loop != self.tiling.shared:
            carried = code.loop(0, size - rest, width, carried, lambda i, v: inside(i, v, width))
            return inside(size - rest, carried, rest) if rest else carried
        start, stop = (code.let(f"mul i64 {end}, {width}") for end in ("%begin", "%end"))
        if not rest:
            return code.loop(start, stop, width, [], lambda i, v: inside(i, v, width))
        last = code.call("i64", "llvm.smin.i64", ("i64", stop), ("i64", str(size - rest)))
        with code.only_if(code.let(f"icmp slt i64 {start}, {last}")):
            code.loop(start, last, width, [], lambda i, v: inside(i, v, width))
        with code.only_if(code.let(f"icmp sgt i64 {stop}, {size}")):
            inside(size - rest, [], rest)
        return []

    def _row(self, scope: _Scope, _: list[Vector]) -> list[Vector]:
        *sweeps, last = self.sweeps
        for sweep in sweeps:
            self._sweep(scope, sweep)
        self._compute(scope, last.computes)
        self._effects(scope, last.effects)
        return []

    def _sweep(self, scope: _Scope, sweep: Sweep) -> None:
        nodes, full = self.nest.nodes, scope.widths
        totals = [self._start(nodes[k], full) for k in sweep.reductions]

        def body(inside: _Scope, carried: list[Vector]) -> list[Vector]:
            for k in sweep.recalls:
                if k not in inside.values:
                    shape = self._shape(inside, self.varying[k])
                    element = operations.register_type(nodes[k].dtype)
                    place, order = self._kept_at(inside, k), range(math.prod(shape))
                    inside.values[k] = _Tile(lanes.load(self.code, element, place, order), shape)
            self._compute(inside, sweep.computes)
            for k in sweep.keeps:
                vector = inside.values[k].vector
                lanes.store(vector, self._kept_at(inside, k), range(vector.lanes))
            self._effects(inside, sweep.effects)
            rows = zip(sweep.reductions, totals, carried, strict=True)
            return [self._add(inside, nodes[k], _Tile(v, t.shape), full) for k, t, v in rows]

        ends = self._loops(self.row_loops, scope, sweep.computes, [t.vector for t in totals], body)
        for k, total, end in zip(sweep.reductions, totals, ends, strict=True):
            outer = self._shape(scope, (1 << self.nest.outer) - 1)
            result = self._folded(nodes[k], _Tile(end, total.shape), outer)
            if result.element != operations.register_type(nodes[k].dtype):
                result = result.convert("fptrunc", "float")
            shape = self._shape(scope, self.varying[k])
            scope.values[k] = _Tile(result.shuffle(_offsets(shape, _lane_strides(outer))), shape)

    def _kept_at(self, scope: _Scope, position: int) -> str:
        """Each trip through the row has room for one whole tile."""
        widths, strides = self.tiling.widths, [0] * len(self.nest.sizes)
        step = math.prod(widths)
        for k in reversed(self.row_loops):
            strides[k], step = step // widths[k], step * self.tiling.trips(k)
        element = operations.register_type(self.nest.nodes[position].dtype)
        offset = self._sum(scope, Access(None, 0, tuple(strides)))
        return self.code.let(f"getelementptr {element}, ptr {self.kept[position]}, i64 {offset}")

    def _start(self, node: Node, shape: Shape) -> _Tile:
        element = operations.register_type(node.dtype)
        if node.op == "sum" and element == "float" and self.row_trips > _SHORT_SUM:
            element, last = "double", shape[-1]
            while last % 2 == 0 and last * 4 > self.machine.vector_bytes:
                last //= 2
            shape = (*shape[:-1], last)
        start = operations.identity(node.op, node.dtype)
        return _Tile(self.code.constant(element, math.prod(shape), start), shape)

    def _add(self, scope: _Scope, node: Node, total: _Tile, full: Shape) -> Vector:
        terms = scope.values[node.args[0]].spread(scope.widths)
        if scope.widths != full:  # a tail
            lane_of = dict(
                zip(_offsets(scope.widths, _lane_strides(full)), itertools.count(), strict=False)
            )
            filler = terms.like(operations.identity(node.op, node.dtype))
            terms = terms.shuffle(
                [lane_of.get(k, terms.lanes) for k in range(math.prod(full))], filler
            )
        terms = self._folded(node, _Tile(terms, full), total.shape)
        if terms.element != total.vector.element:
            terms = terms.convert("fpext", "double")
        return operations.apply(operations.COMBINERS[node.op], node.dtype, total.vector, terms)

    def _folded(self, node: Node, tile: _Tile, shape: Shape) -> Vector:
        """Combine lanes in pairs until only `shape` is left."""
        vector, current = tile.vector, list(tile.shape)
        for k, wanted in enumerate(shape):
            leftovers = []
            while current[k] > wanted:
                strides, size = _lane_strides(tuple(current)), current[k]
                if size % 2:
                    current[k] = 1
                    last = _offsets(tuple(current), strides)
                    leftovers.append(vector.shuffle([n + (size - 1) * strides[k] for n in last]))
                current[k] = size // 2
                low = _offsets(tuple(current), strides)
                halves = (vector.shuffle([n + d * strides[k] for n in low]) for d in (0, size // 2))
                vector = operations.apply(operations.COMBINERS[node.op], node.dtype, *halves)
            for rest in leftovers:
                vector = operations.apply(operations.COMBINERS[node.op], node.dtype, vector, rest)
        return vector

    def _shape(self, scope: _Scope, mask: int) -> Shape:
        return tuple([width if mask >> k & 1 else 1 for k, width in enumerate(scope.widths)])

    def _compute(self, scope: _Scope, wanted: list[int]) -> None:
        outside = ~sum(1 << k for k in scope.counters)
        for k in wanted:
            node = self.nest.nodes[k]
            if k in scope.values or self.varying[k] & outside:
                continue
            if all(arg in scope.values for arg in node.args):
                shape = self._shape(scope, self.varying[k])
                scope.values[k] = _Tile(self._value(scope, node, shape), shape)

    def _value(self, scope: _Scope, node: Node, shape: Shape) -> Vector:
        code, element = self.code, operations.register_type(node.dtype)
        if node.op == "number":
            return code.constant(element, 1, node.detail)
        if node.op == "scalar":
            stored = "double" if node.dtype.is_floating_point else "i64"
            number = lanes.load(code, stored, self._slot(node.detail), [0])
            return number.differs(0) if node.dtype is torch.bool else number
        if node.op == "index":
            first = Vector(code, "i64", 1, "poison")
            first = first.made(f"insertelement {first}, i64 {self._sum(scope, node.detail)}, i32 0")
            steps = _offsets(shape, node.detail.strides)
            return first.shuffle([0] * len(steps)) + code.constants("i64", steps)
        if node.op == "load":
            return operations.unpacked(self._load(scope, node, shape), node.dtype)
        args = [scope.values[arg].spread(shape) for arg in node.args]
        source = self.nest.nodes[node.args[-1]].dtype
        if node.op == "cast":
            return operations.cast(args[0], source, node.dtype, self.tidy[node.args[0]])
        return operations.apply(node.op, source, *args)

    def _load(self, scope: _Scope, node: Node, shape: Shape) -> Vector:
        code, element = self.code, operations.memory_type(node.dtype)
        pointer, offsets = self._pointer(scope, node), _offsets(shape, node.detail.strides)
        if node.args:
            moved = scope.values[node.args[0]]
            if moved.vector.lanes > 1:
                return lanes.gather(
                    element, pointer, moved.spread(shape) + code.constants("i64", offsets)
                )
            amount = code.let(f"extractelement {moved.vector}, i32 0")
            pointer = code.let(f"getelementptr {element}, ptr {pointer}, i64 {amount}")
        return lanes.load(code, element, pointer, offsets)

    def _effects(self, scope: _Scope, positions: list[int]) -> None:
        for k in positions:
            node = self.nest.nodes[k]
            value = scope.values[node.args[0]]
            if node.op == "require":
                with self.code.only_if((~value.vector).any(), rarely=True):
                    self.code.do("store atomic i64 1, ptr %slots monotonic, align 8")
                continue
            shape = self._shape(scope, self.varying[k])
            data = operations.packed(value.spread(shape), node.dtype)
            lanes.store(data, self._pointer(scope, node), _offsets(shape, node.detail.strides))

    def _pointer(self, scope: _Scope, node: Node) -> str:
        element, base = operations.memory_type(node.dtype), self.pointers[node.detail.buffer]
        return self.code.let(
            f"getelementptr {element}, ptr {base}, i64 {self._sum(scope, node.detail)}"
        )

    def _sum(self, scope: _Scope, access: Access) -> str:
        """The address of the first lane."""
        code, constant, text = self.code, access.offset, ""
        terms: tuple[tuple[int, int], ...] = ()
        for k, stride in enumerate(access.strides):
            counter = scope.counters[k] if stride else 0
            if isinstance(counter, int):
                constant += counter * stride
                continue
            terms += ((k, stride),)
            if terms not in scope.sums:
                term = counter if stride == 1 else code.let(f"mul nsw i64 {counter}, {stride}")
                scope.sums[terms] = code.let(f"add nsw i64 {text}, {term}") if text else term
            text = scope.sums[terms]
        if text and constant:
            return code.let(f"add nsw i64 {text}, {constant}")
        return text or str(constant)


def _tidy_nans(nodes: Sequence[Node]) -> list[bool]:
    """For each node, whether its NaNs come from bfloat16 or from arithmetic, and so round to NaN."""
    tidy: list[bool] = []
    for node in nodes:
        if node.dtype is torch.bfloat16 or not node.dtype.is_floating_point or node.op == "number":
            tidy.append(True)
        else:
            tidy.append(node.op not in ("load", "scalar") and all(tidy[arg] for arg in node.args))
    return tidy
