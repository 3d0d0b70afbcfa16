"""Run-time integers as indices: `x[i]`, `x[i : i + n]`, `select` and `narrow`.

The view keeps its shape and strides, and only its offset *moves*. A guard on the range keeps errors
eager's. When the call has ended, an index is specialized if anything depends on that offset.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from thunder_compiler.capture.recording import aliasing
from thunder_compiler.capture.recording.recorder import Recorder
from thunder_compiler.capture.recording.scalars import Scalars
from thunder_compiler.capture.recording.training import Training
from thunder_compiler.capture.symbolic.saved_numbers import SavedNumbers
from thunder_compiler.ir import Op, Value, effects, prims
from thunder_compiler.passes.pure_forms import is_elementwise
from thunder_compiler.torch_private import traits

Tensor = torch.Tensor
CALLS = ("getitem", "setitem", "select", "narrow")


class _Move(NamedTuple):
    numbers: list[Any]
    fixed: tuple[Any, ...]  # the arguments of the view as they were recorded


class Positions:
    def __init__(
        self, recorder: Recorder, scalars: Scalars, training: Training, saved_numbers: SavedNumbers
    ) -> None:
        self.recorder = recorder
        self.scalars = scalars
        self.training = training
        self.saved_numbers = saved_numbers
        self.by_windows = False  # whether autograd has treated a view as a window on its base
        self._moves: dict[Op, _Move] = {}

    @staticmethod
    def entries(call: Op) -> tuple[Any, ...]:
        """Returns the entries of the call's index, as they would stand between brackets."""
        if call.name == "select":
            return call.args[2:]
        return call.args[1] if type(call.args[1]) is tuple else (call.args[1],)

    def bind(self, call: Op, parts: list[Op]) -> dict[Op, Op] | None:
        """Maps each view among the parts that moves to its new form. Specializes other indices."""
        if call.kwargs or type(call.args[0]) is not Value or len(call.args) < 2:
            return None
        if not any(call.args[0] in part.args[:1] for part in parts):  # a subclass has unwrapped
            return None
        if call.name == "narrow":
            return self._narrow(call, parts)
        entries, changes = self.entries(call), dict[Op, Op]()
        if call.name == "select":
            self.scalars.specialize(call.args[1])
        elif call.name == "setitem" and type(call.args[2]) in (tuple, list):
            self.scalars.specialize_all(call.args[2])
        integers = [entry for entry in entries if type(entry) is int]
        selects = [part for part in parts if part.name == "select"]
        # Torch may or may not leave out a slice that takes everything.
        ranges = [entry for entry in entries if type(entry) is slice and entry != slice(None)]
        slices = [p for p in parts if p.name == "slice" and p.result.type != p.args[0].type]
        rest = [entry for entry in entries if type(entry) not in (int, slice, Value)]
        kinds: list[Any] = [(integers, selects, self._select), (ranges, slices, self._slice)]
        for wanted, found, bind in kinds:
            if len(wanted) != len(found):
                rest += wanted
                continue
            for entry, part in zip(wanted, found, strict=True):
                if new := _can_move(part) and bind(entry, part):
                    changes[part] = new
                else:
                    rest.append(entry)
        self.scalars.specialize_all(rest)
        return changes

    def _select(self, index: int, part: Op) -> Op | None:
        if not self.scalars.is_tracked(index) or part.args[2] != index:
            return None
        size = _size(part)
        self.scalars.guard("in_range", "{1} <= {0} < {2}", index, -size, size)
        return self._move(part, [index])

    def _slice(self, entry: slice, part: Op) -> Op | None:
        scalars, bounds = self.scalars, [entry.start, entry.stop]
        if not all(map(scalars.is_tracked, bounds)) or list(part.args[2:4]) != bounds:
            return None
        scalars.specialize(entry.step)
        step, length = part.args[4] if part.args[4:] else 1, part.result.tensor.shape[part.args[1]]
        test = "len(range({2})[{0}:{1}:{3}]) == {4}"
        scalars.guard("same_length", test, *bounds, _size(part), step, length)
        return self._move(part, bounds)

    def _narrow(self, call: Op, parts: list[Op]) -> dict[Op, Op] | None:
        scalars, (part, *others) = self.scalars, parts
        if others or len(call.args) != 4 or part.name != "slice" or not _can_move(part):
            return None
        _, axis, start, length = call.args
        scalars.specialize_all((axis, length))
        if not scalars.is_tracked(start) or part.args[2] != start:
            return None
        scalars.guard("in_range", "0 <= {0} <= {1}", start, _size(part) - length)
        stop = scalars.compute("add", "{0} + {1}", int.__add__, (start, length))
        return {part: self._move(part, [start, stop])}

    def _move(self, part: Op, numbers: list[Any]) -> Op:
        values = {2 + i: self.scalars.operand(number) for i, number in enumerate(numbers)}
        new = part.replace(args=tuple(values.get(i, arg) for i, arg in enumerate(part.args)))
        self._moves[new] = _Move(numbers, part.args)
        if part in self.training.links:
            self.saved_numbers.follow_position(part, numbers, values)
        return new

    def finish(self, results: list[Any]) -> None:
        if not self._moves:
            return
        recorder, scalars = self.recorder, self.scalars
        moving = self._survey()
        self.recorder.fixed_roots.update(
            v for group in aliasing.written_groups(recorder) for v in group
        )
        if self.by_windows:
            self.recorder.fixed_roots |= recorder.written
        for x in results:  # autograd makes such a result again, by the recorded operations
            if isinstance(x, Tensor) and x.requires_grad and (value := recorder.known(x)) in moving:
                self.recorder.fixed_roots.add(value.root)
        for op, move in self._moves.items():
            is_specialized = not all(map(scalars.is_tracked, move.numbers))
            if is_specialized or op.result.root in self.recorder.fixed_roots:
                scalars.specialize_all(move.numbers)
        for op, move in self._moves.items():
            if not any(map(scalars.is_tracked, move.numbers)):
                op.args = move.fixed

    def _survey(self) -> set[Value]:
        """Gives the views that move, and notes the roots in which none may."""
        moving: set[Value] = set()
        makers: dict[Value, Op] = {}
        for op in (leaf for call in self.recorder.ops for leaf in call.leaves()):
            sources = [value for value in op.inputs if value in moving]
            views = [value for value in op.outputs if value.place]
            if op.target is prims.strided or (sources and views and not _keeps_distance(op)):
                self.recorder.fixed_roots.update(view.root for view in views)
            makers.update(dict.fromkeys(views, op))
            if op in self._moves or sources:
                moving.update(views)
            for value in effects.written(op) if sources else ():
                if not _is_safe_write(op, value, moving, makers):
                    self.recorder.fixed_roots.add(value.root)
        return moving


def _size(view: Op) -> int:
    return view.args[0].tensor.shape[view.args[1]]


def _can_move(view: Op) -> bool:
    if len(view.args) < 3 or not view.result.place or not view.result.tensor.numel:
        return False
    is_smaller = view.result.tensor.numel < view.args[0].tensor.numel
    return is_smaller and view.args[0].tensor.strides[view.args[1]] > 0


def _keeps_distance(op: Op) -> bool:
    """Tells whether a view can be made again from its operand, wherever that lies."""
    return effects.is_view(op) and op.name not in traits.AS_STRIDED


def _is_safe_write(op: Op, target: Value, moving: set[Value], makers: dict[Value, Op]) -> bool:
    """Tells whether a write does the same wherever the views that it takes lie."""
    if target in moving:
        is_plain = not (target.tensor.dtype.is_complex or target.tensor.overlaps)
        if not (is_plain and is_elementwise(op) and len(effects.written(op)) == 1):
            return False
    together = {value for value in op.inputs if value.root is target.root}
    if len(together) == 1 or moving.isdisjoint(together):
        return True
    first, *others = (_path(value, makers) for value in together)
    return first is not None and all(path == first for path in others)


def _path(view: Value, makers: dict[Value, Op]) -> list[Any] | None:
    """Views with equal paths differ at most in the rows they select, so none overlap in part."""
    path = []
    while view.place:
        op = makers.get(view)
        if op is None or op.name not in ("select", "slice"):
            return None
        path.append((op.name, op.args[1 : 2 if op.name == "select" else None]))
        view = op.args[0]
    return path
