"""Numbers and strings that may differ from call to call without a new trace.

The call gets a real `int`, `float` or `str`, but a fresh object, and its identity says which value
it is. Arithmetic on it is recorded. A comparison guards only its outcome. Any other use
*specializes* it: the trace then holds for that one value.
"""

from __future__ import annotations

import ctypes
import marshal
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

from thunder_compiler.capture.kinds import NUMPY_NUMBERS, SCALARS, VALUE_TYPES
from thunder_compiler.capture.recording.history import Change
from thunder_compiler.capture.recording.recorder import Recorder
from thunder_compiler.ir import Expression, Value

if TYPE_CHECKING:
    from thunder_compiler.capture.recording.reads import Reads


_ZERO = 0


class Tracked(NamedTuple):
    """A run-time scalar. It is `early` if the prologue knows it, and else comes from the data."""

    copy: Any
    value: Value
    early: bool
    change: Change = Change.UNLIKELY


def _fresh(scalar: Any) -> Any:
    """Returns an equal object that nothing else refers to. The empty string has none."""
    if type(scalar) is str:
        return "".join([scalar, ""])
    if type(scalar) in NUMPY_NUMBERS:
        return type(scalar)(scalar.item())
    if type(scalar) is int and -5 <= scalar <= 256:
        # CPython shares these, except when it reads one in marshal's format for long integers.
        digits = ((scalar > 0) - (scalar < 0)).to_bytes(4, "little", signed=True)
        fresh = marshal.loads(b"l" + digits + abs(scalar).to_bytes(2, "little"))
        if (
            not fresh and fresh is not _ZERO
        ):  # marshal leaves its one digit unset, and C may copy it
            ctypes.memset(id(fresh) + int.__basicsize__, 0, int.__itemsize__)
        return fresh
    return marshal.loads(marshal.dumps(scalar))


class Scalars:
    def __init__(self, reads: Reads, recorder: Recorder) -> None:
        self.reads = reads
        self.recorder = recorder
        self.tracked: dict[int, Tracked] = {}
        self._originals: dict[int, tuple[Any, Any]] = {}

    def is_tracked(self, thing: Any) -> bool:
        return id(thing) in self.tracked

    def is_dynamic(self, number: Any, at_least: Change = Change.LIKELY) -> bool:
        return self.is_tracked(number) and self.tracked[id(number)].change >= at_least

    def track(self, value: Value, scalar: Any, early: bool, change: Change = Change.SEEN) -> Any:
        scalar = self.original(scalar)  # `int(x)` and `max(x, y)` hand an operand back
        copy = _fresh(scalar) if type(scalar) in SCALARS else scalar
        if copy is scalar or copy is _fresh(scalar):
            self._specialize(Tracked(scalar, value, early))
            return scalar
        self.tracked[id(copy)] = Tracked(copy, value, early, change)
        self._originals[id(copy)] = (copy, scalar)
        return copy

    def original(self, thing: Any) -> Any:
        entry = self._originals.get(id(thing))
        return entry[1] if entry else thing

    def specialize(self, thing: Any) -> None:
        if tracked := self.tracked.pop(id(thing), None):
            self._specialize(tracked)

    def specialize_all(self, things: Iterable[Any]) -> None:
        """The scalars inside tuples, lists and slices are specialized too."""
        for thing in things:
            if type(thing) is slice:
                self.specialize_all((thing.start, thing.stop, thing.step))
            elif type(thing) in (tuple, list):
                self.specialize_all(thing)
            else:
                self.specialize(thing)

    def guard(self, name: str, condition: str, *args: Any) -> None:
        """The trace holds only while this template on the arguments is true, as it is now."""
        self.compute(name, condition, lambda *_: True, args)

    def _specialize(self, tracked: Tracked) -> None:
        scalar = self.original(tracked.copy)
        if tracked.early:
            self.reads.guard_value(tracked.value, scalar, typed=type(scalar) in SCALARS)
        else:
            self.recorder.check(tracked.value, scalar)

    def plain(self, thing: Any) -> Any:
        """Converts a run-time NumPy number as torch would, and returns anything else as it is."""
        if not self.is_tracked(thing) or not (kind := NUMPY_NUMBERS.get(type(thing))):
            return thing
        return self.compute(kind.__name__, kind.__name__ + "({0})", kind, (thing,))

    def operand(self, thing: Any) -> Any:
        """Returns the computation's value for a tracked scalar. Anything else stands for itself."""
        tracked = self.tracked.get(id(thing))
        if tracked is None:
            return thing
        return self.recorder.pass_in(tracked.value) if tracked.early else tracked.value

    def among(self, things: Any) -> list[Tracked] | None:
        """Lists the tracked scalars, or None unless all are values or flat sequences of them."""
        found = []
        for thing in things:
            is_flat = type(thing) in (tuple, list) and not self.reads.is_outside(thing)
            for item in thing if is_flat else (thing,):
                if type(item) not in VALUE_TYPES:
                    return None
                if tracked := self.tracked.get(id(item)):
                    found.append(tracked)
        return found

    def compute(
        self, name: str, template: str, fn: Callable[..., Any], args: tuple[Any, ...], *extra: Any
    ) -> Any:
        """Calls `fn(*args)`, and records it as the template on the arguments and then `extra`.

        The arguments are such as `among` takes.
        """
        used = self.among(args) or []
        try:
            result = fn(*args)
        except Exception:
            self.specialize_all(tracked.copy for tracked in used)
            raise
        if not used:
            return result
        if type(result) not in SCALARS and type(result) not in (bool, numpy.bool_):
            self.specialize_all(tracked.copy for tracked in used)
            return result
        early = all(tracked.early for tracked in used)
        operands = (*self._operands(args, early), *extra)
        recorder = self.recorder
        if early:
            words = [tracked.value.name for tracked in used]
            value = Value(self._words(template, args, name, words), type(result))
            self.reads.emit(Expression(name, template), operands, value)
        else:
            value = recorder.emit(
                Expression(name, template), operands, recorder.new_value(type(result))
            )
        if name in ("pow", "min", "max"):  # the values decide the type
            self._guard_type(value, type(result), early)
        return self.track(value, result, early, max(tracked.change for tracked in used))

    def _operands(self, args: Any, early: bool) -> Any:
        if type(args) in (tuple, list):
            return type(args)([self._operands(arg, early) for arg in args])
        if early and (tracked := self.tracked.get(id(args))):
            return tracked.value
        return self.operand(args) if self.is_tracked(args) else self.original(args)

    def _words(self, template: str, args: tuple[Any, ...], name: str, words: list[str]) -> str:
        """Names a result of the prologue, for the message that is shown when its guard fails."""
        if template.startswith("{0} ") and len(args) == 2:
            texts = [t.value.name if (t := self.tracked.get(id(a))) else repr(a) for a in args]
            text = template.format(*texts)
        else:
            text = f"{name}({', '.join(words)})"
        return text if len(text) <= 60 else f"{name}(...)"

    def _guard_type(self, value: Value, kind: type, early: bool) -> None:
        if early:
            self.reads.guard_type(value, kind)
        else:
            expression = Expression("type", "type({0}).__name__")
            self.recorder.check_expression(expression, (value,), kind.__name__)
