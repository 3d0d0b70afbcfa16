"""Computes a region's results on torch a piece at a time, so that a comparison needs little memory.

A piece of a result is a box of its indices. Each primitive says which boxes of its operands that
takes, and a box is halved until the work on it fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunder_compiler.executors.gpu import reference
from thunder_compiler.fusion.dataflow import Dataflow
from thunder_compiler.ir import Kind, Op, Place, TensorType, Trace, Value, map_values, prims

Tensor = torch.Tensor
Box = tuple[tuple[int, int], ...]  # a start and a stop for each axis
Piece = tuple[Value, Box]

_WORKING_BYTES = 16  # for each element, inside an operator or a comparison
_COMBINE: dict[Any, Callable[..., Tensor]] = {
    prims.sum: torch.add,
    prims.amax: torch.maximum,
    prims.amin: torch.minimum,
}


def whole(type: TensorType) -> Box:
    return tuple((0, size) for size in type.shape)


def cut(tensor: Tensor, box: Box) -> Tensor:
    return tensor[tuple(slice(*bounds) for bounds in box)]


class Graph:
    """A region without writes: `makers` has the operation for each value, `places` each view's.

    `results` are its outputs and then the new contents of its `windows`, which are the parts of
    inputs that it overwrites.
    """

    def __init__(self) -> None:
        self.makers: dict[Value, Op] = {}
        self.places: dict[Value, Place] = {}
        self.results: list[Value] = []
        self.windows: list[tuple[Place, TensorType]] = []

    @staticmethod
    def of(region: Trace, has_aliases: bool) -> Graph | None:
        """Returns None unless the region is all primitives, and uses no partly written tensor.

        With `has_aliases`, a write into one input may change another.
        """
        graph, flow = Graph(), Dataflow(region, region.ops[0].executor or "")
        inputs = set(region.inputs)
        if not all(map(flow.is_ours, range(len(region.ops)))):
            return None
        latest: dict[Value, Value | None] = {}  # of written roots; None after a write into a part
        windows: dict[Value, tuple[Value, Value]] = {}

        def read(value: Value) -> Value:
            root, offset = flow.place(value)
            now = latest.get(root, root)
            if now is None or (has_aliases and windows and root in inputs):
                raise LookupError
            if value is root:
                return now
            graph.places[view := Value(value.name, value.type)] = Place(now, offset)
            return view

        try:
            for op in region.ops:
                if op.target is prims.write:
                    (old, new), root = op.args, flow.place(op.args[0]).root
                    read(old)
                    stored = Value(old.name, old.type)
                    graph.makers[stored] = Op(prims.copy, (read(new), ()), {}, stored)
                    if root in latest and old is not root:
                        raise LookupError
                    latest[root] = stored if old is root else None
                    windows |= {root: (old, stored)} if root in inputs else {}
                elif op.target.kind not in (Kind.VIEW, Kind.CHECK):
                    graph.makers[op.result] = op.replace(args=map_values(read, op.args))
            graph.results = [*map(read, region.outputs), *(new for _, new in windows.values())]
        except LookupError:
            return None
        graph.windows = [(flow.place(old), old.tensor) for old, _ in windows.values()]
        return graph


class _Plan(NamedTuple):
    steps: list[tuple[Piece, list[Piece], list[Piece]]]  # a piece, its operands, and those it frees
    peak: int  # in bytes


class Pieces:
    """Computes results in pieces. `known` has the region's inputs, or host copies of them."""

    def __init__(self, graph: Graph, known: dict[Value, Any], room: int, varied: bool) -> None:
        self._graph, self._known, self._room, self._varied = graph, dict(known), room, varied
        self._positions = {value: k for k, value in enumerate(graph.makers)}
        spare = room // 2
        for value, op in graph.makers.items():
            if op.target.kind is Kind.REDUCE and value.span <= spare:
                spare -= value.span
                self._known[value] = self._reduced(op)
            elif op.target.kind is Kind.CREATE and op.target not in (prims.full, prims.iota):
                self._known[value] = self._compute(op, map_values(known.__getitem__, op.args))

    def of(self, value: Value) -> Iterator[tuple[Box, Tensor]]:
        """Yields pieces that make up the value."""
        todo = [whole(value.tensor)]
        while todo:
            box = todo.pop()
            plan = self._plan((value, box))
            if plan.peak > self._room and (halves := self._halves(value, box, plan.peak)):
                todo += reversed(halves)
            else:
                yield box, self._run(plan)

    def at(self, value: Value, box: Box) -> Tensor:
        return self._run(self._plan((value, box)))

    def _halves(self, value: Value, box: Box, peak: int) -> Sequence[Box]:
        """Halves a box along the outermost axis on which that saves memory, if there is one."""
        for axis in value.tensor.order:
            start, stop = box[axis]
            if (middle := (start + stop + 1) // 2) < stop:
                halves = [_with(box, axis, start, middle), _with(box, axis, middle, stop)]
                if self._plan((value, halves[0])).peak < 0.9 * peak:
                    return halves
        return ()

    def _reduced(self, op: Op) -> Tensor:
        """Computes a reduction once and whole, as each piece of a result may need all of it."""
        x, axes = op.args
        total = None
        for box, piece in self.of(x):
            part = self._compute(op, (piece, axes))
            if total is None and op.target is prims.sum:
                total = part.new_zeros(op.result.tensor.shape)
            elif total is None:
                total = self.at(x, whole(op.result.tensor)).to(part.dtype, copy=True).contiguous()
            into = cut(total, tuple((0, 1) if k in axes else span for k, span in enumerate(box)))
            _COMBINE[op.target](into, part, out=into)
        assert total is not None
        return total

    def _plan(self, goal: Piece) -> _Plan:
        needs: dict[Piece, list[Piece]] = {}
        todo = [goal]
        while todo:
            if (piece := todo.pop()) not in needs:
                needs[piece] = self._operands(*piece)
                todo += needs[piece]
        order = sorted(needs, key=lambda piece: self._position(piece[0]))
        last_use = {operand: piece for piece in order for operand in needs[piece]}
        steps, live, peak = [], 0, 0
        for piece in order:
            spent = [x for x in dict.fromkeys(needs[piece]) if last_use[x] == piece]
            steps.append((piece, needs[piece], spent))
            live += self._size(*piece)
            is_worked_on = piece == goal or piece[0] in self._graph.makers
            peak = max(peak, live + _WORKING_BYTES * _count(piece[1]) * is_worked_on)
            live -= sum(self._size(*x) for x in spent)
        return _Plan(steps, peak)

    def _position(self, value: Value) -> tuple[int, bool]:
        root = self._graph.places.get(value, (value,))[0]
        return self._positions.get(root, -1), root is not value

    def _size(self, value: Value, box: Box) -> int:
        root, offset = self._graph.places.get(value, (value, 0))
        if root in self._known and self._known[root].device == value.tensor.device:
            return 0
        if root not in self._known and root is not value:
            box = _cover(root.tensor, value.tensor, offset, box)  # a view keeps all of it
        return _count(box) * value.tensor.dtype.itemsize

    def _operands(self, value: Value, box: Box) -> list[Piece]:
        root, offset = self._graph.places.get(value, (value, 0))
        if root in self._known:
            return []
        if root is not value:
            return [(root, _cover(root.tensor, value.tensor, offset, box))]
        op = self._graph.makers[value]
        if op.target is prims.cat:
            return list(_within_cat(op, box))
        if op.target is prims.gather:
            source, axis, index = op.args
            return [(source, _with(box, axis, 0, source.tensor.shape[axis])), (index, box)]
        for axis in op.args[1] if op.target.kind is Kind.REDUCE else ():
            box = _with(box, axis, 0, op.args[0].tensor.shape[axis])
        return [(x, box) for x in op.inputs if x.is_tensor]

    def _run(self, plan: _Plan) -> Tensor:
        made: dict[Piece, Tensor] = {}
        for piece, operands, spent in plan.steps:
            made[piece] = self._piece(*piece, operands, [made[x] for x in operands])
            for x in spent:
                del made[x]
        return made[plan.steps[-1][0]]

    def _piece(self, value: Value, box: Box, operands: list[Piece], given: list[Tensor]) -> Tensor:
        type, (root, offset) = value.tensor, self._graph.places.get(value, (value, 0))
        shape = tuple(stop - start for start, stop in box)
        if root in self._known:
            found = self._known[root]
            if root is not value:
                found = prims.strided(found, type.shape, type.strides, offset)
            return cut(found, box).to(type.device)
        if root is not value:
            cover = given[0].new_empty_strided(given[0].shape, root.tensor.strides)
            start = offset + _start(type, box) - _start(root.tensor, operands[0][1])
            return cover.copy_(given[0]).as_strided(shape, type.strides, start)
        op = self._graph.makers[value]
        if op.target is prims.copy:
            return given[0]
        if op.target is prims.iota:
            return torch.arange(*box[0], device=type.device)
        if op.target is prims.cat:
            return torch.cat(given, op.args[1])
        supply = iter(given)
        args = map_values(lambda x: next(supply) if x.is_tensor else self._known[x], op.args)
        if op.target is prims.full:
            return self._compute(op, ((), *args[1:])).expand(shape)
        return self._compute(op, args)

    def _compute(self, op: Op, args: Sequence[Any]) -> Tensor:
        return reference.compute(op, args, {}, self._positions[op.result], self._varied)


def _count(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


def _with(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def _start(type: TensorType, box: Box) -> int:
    return sum(start * stride for (start, _), stride in zip(box, type.strides, strict=True))


def _within_cat(op: Op, box: Box) -> Iterator[Piece]:
    (parts, axis), at = op.args, 0
    for part in parts:
        size = part.tensor.shape[axis]
        start, stop = max(box[axis][0] - at, 0), min(box[axis][1] - at, size)
        if start < stop:
            yield part, _with(box, axis, start, stop)
        at += size


def _cover(root: TensorType, view: TensorType, offset: int, box: Box) -> Box:
    """Returns the smallest box of `root` that holds the memory which a box of its view spans."""
    first = offset + _start(view, box)
    last = offset + _start(view, tuple((stop - 1, stop) for _, stop in box))
    cover = whole(root)
    for axis in (axis for axis in root.order if root.shape[axis] > 1):
        (low, first), (high, last) = (divmod(x, root.strides[axis]) for x in (first, last))
        cover = _with(cover, axis, low, high + 1)
        if low != high:
            break
    return cover
