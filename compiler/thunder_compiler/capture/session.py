"""One call while it is being recorded. If the capture gives up, the call simply goes on."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from thunder_compiler.capture.bytecode.rewrite import is_rewritten
from thunder_compiler.capture.current import current
from thunder_compiler.capture.dispatch import operators
from thunder_compiler.capture.distributed import Distributed
from thunder_compiler.capture.kinds import DESCRIPTORS, is_a
from thunder_compiler.capture.python import attributes, calls, hooks
from thunder_compiler.capture.recording.containers import Containers
from thunder_compiler.capture.recording.global_state import Ambient
from thunder_compiler.capture.recording.reads import Reads
from thunder_compiler.capture.recording.recorder import Recorder
from thunder_compiler.capture.recording.scalars import Scalars
from thunder_compiler.capture.recording.shapes import Loose
from thunder_compiler.capture.recording.writes import Writes
from thunder_compiler.capture.symbolic.positions import Positions
from thunder_compiler.capture.symbolic.saved_numbers import SavedNumbers
from thunder_compiler.capture.training import Training
from thunder_compiler.errors import Unsupported, is_out_of_memory
from thunder_compiler.ir import Source, Value
from thunder_compiler.options import Options
from thunder_compiler.torch_private.dispatch import Watcher, run_unrecorded

_FREE_STEPS, _STEPS_PER_OPERATION = 200_000, 200
_LONGEST_LOOP, _LONGEST_TRAINING_LOOP = 48, 4


@dataclass
class GaveUp:
    """`lasting` is False where the same call might be captured the next time."""

    reason: str
    remedy: str
    stack: tuple[Source, ...]
    lasting: bool
    details: str = ""
    codes: frozenset[tuple[str, int]] = frozenset()  # file and first line of each running function
    by_design: bool = False  # at a wrapper such as DDP, which is meant to run as Python


class Session:
    def __init__(
        self, options: Options, make_router: Callable[[GaveUp], Any], history: dict[str, Any]
    ) -> None:
        self.options = options
        self.active = True
        self.gave_up: GaveUp | None = None
        self.root: types.FrameType | None = None
        self._make_router, self._history = make_router, history
        self._operations = 0
        self._steps = _FREE_STEPS
        self._make_parts()
        self.watcher = Watcher(functools.partial(operators.handle, self.recorder))

    def _make_parts(self) -> None:
        self.twins: dict[int, tuple[Any, Any]] = {}
        self.set_variables: Counter[Any] = Counter()
        self.shared_arrays: list[numpy.ndarray] = []
        self.data_aliases = weakref.WeakValueDictionary[int, torch.Tensor]()  # from `.data`, by id
        self.drawn_arrays: dict[int, tuple[numpy.ndarray, Value]] = {}
        self.copied_tensors: dict[int, Any] = {}  # by the memo of each `deepcopy`
        self.at_finish: list[Callable[[], None]] = []
        self._kept: list[Any] = []
        self._sources: dict[tuple[int, int], Source] = {}
        self._jitted_calls: Counter[Any] = Counter()
        self.reads = Reads(self)
        self.scalars = Scalars(self, self._history)
        self.loose = Loose(self)
        self.positions = Positions(self)
        self.saved_numbers = SavedNumbers(self)
        self.containers = Containers(self)
        self.classes = attributes.Classes(self)
        self.lookup = self.classes.lookup
        self.writes = Writes(self)
        self.recorder = Recorder(self)
        self.ambient = Ambient(self)
        self.training = Training(self)
        self.distributed = Distributed(self)

    def close(self) -> None:
        """Let go of the user's objects now, without waiting for the garbage collector."""
        self.watcher.handle = run_unrecorded
        self._make_parts()
        self.root = None

    def give_up(
        self,
        reason: str,
        remedy: str = "",
        lasting: bool = True,
        details: str = "",
        by_design: bool = False,
    ) -> None:
        if self.active:
            self.active = False
            codes = frozenset(
                (f.f_code.co_filename, f.f_code.co_firstlineno) for f in self._frames()
            )
            self.gave_up = GaveUp(reason, remedy, self.stack(), lasting, details, codes, by_design)
            if current.session is self:
                self._hand_over(self.gave_up)

    def _hand_over(self, gave_up: GaveUp) -> None:
        """Let the rest of the call run plainly. Inside an operator the watcher cannot stop yet."""
        route, watcher = self._make_router(gave_up), self.watcher

        def stop_then_route(fn: Any) -> Any:
            if watcher.stop():
                current.router = route
            return route(fn)

        current.session, current.router = None, route if watcher.stop() else stop_then_route

    @contextlib.contextmanager
    def guarded(self, dry: bool = False) -> Iterator[None]:
        """Around bookkeeping, whose failure must not reach the user's call."""
        try:
            yield
        except Unsupported as error:
            if dry:
                raise
            self.give_up(error.reason, error.remedy)
        except Exception as error:
            if is_out_of_memory(error):
                self.give_up("memory ran out while the call was recorded", lasting=False)
            else:
                self.give_up(f"the capture failed with {error!r}", details=traceback.format_exc())
            if dry:
                raise

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Around code that is no part of the trace."""
        outer, current.session = current.session, None
        try:
            with self.recorder.paused():
                yield
        finally:
            if self.active:
                current.session = outer
            elif outer is self and self.gave_up:
                self._hand_over(self.gave_up)

    def native(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call something as it is. The operators that it runs are still recorded."""
        return fn(*args, **kwargs)

    def callee(self, fn: Any) -> Any:
        if self.active:
            return calls.callee(self, fn)
        return current.router(fn) if current.router else fn

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.callee(fn)(*args, **kwargs)

    def call_method(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a special method, which Python looks up in the class alone."""
        method = self.lookup(type(owner), name)
        if type(method) is types.FunctionType or type(method) in DESCRIPTORS:
            return self.callee(method)(owner, *args, **kwargs)
        return self.call(attributes.bind(self, method, owner, type(owner), name), *args, **kwargs)

    def get_attribute(self, owner: Any, name: str) -> Any:
        return attributes.get_attribute(self, owner, name)

    def instantiate(self, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return calls.instantiate(self, cls, *args, **kwargs)

    def twin(self, fn: Any) -> types.FunctionType:
        with self.guarded():
            return hooks.with_hooks(fn)
        return fn

    def keep(self, thing: Any) -> None:
        """Keep an object alive, so that its id stays its own."""
        self._kept.append(thing)

    def reshape_input(self, operator: Any, tensor: torch.Tensor, *axes: Any) -> None:
        self.reads.overwrite(tensor, "shape", None)
        self.writes.call(operator, tensor, *axes)

    def may_vary(self, thing: Any) -> bool:
        """Whether it is a NumPy array that can hold other numbers in the next call."""
        is_drawn = id(thing) in self.drawn_arrays
        return is_drawn or (type(thing) is numpy.ndarray and self.reads.is_outside(thing))

    def use_array(self, array: numpy.ndarray) -> None:
        if self.reads.is_outside(array):
            self.give_up("the call reads a NumPy array from outside", "Pass it as a tensor.")
        elif id(array) in self.drawn_arrays:
            self.give_up("the call computes on a random NumPy array", "Make it a tensor first.")
        elif any(numpy.may_share_memory(array, other) for other in self.shared_arrays):
            self.give_up("the call uses a NumPy array whose memory a tensor may share")

    def step(self) -> None:
        self._steps -= 1
        if not self._steps:
            self.give_up(
                "the call runs a great deal of Python for the tensor operations in it",
                "Jit the part that computes on tensors.",
            )

    def count_operation(self) -> None:
        self._operations += 1
        self._steps += _STEPS_PER_OPERATION
        if self._operations > self.options.max_operations and not self.recorder.dry:
            self.give_up(
                f"the trace is longer than {self.options.max_operations} operations",
                "Jit the body of the loop, or raise `max_operations`.",
            )

    def count_jitted_call(self, jitted: Any, args: tuple[Any, ...]) -> None:
        """A loop around a jitted function is better left to Python than unrolled."""
        layer = id(args[0]) if args and is_a(args[0], torch.nn.Module) else None
        key = (id(jitted), layer, self.stack())
        self._jitted_calls[key] += 1
        longest = _LONGEST_TRAINING_LOOP if self.training.freed else _LONGEST_LOOP
        if self._jitted_calls[key] > longest and not self.options.strict:
            name = jitted.__name__
            self.give_up(
                f"a loop calls {name} more than {longest} times",
                f"None is needed: the loop runs in Python, and {name} is compiled on its own.",
            )

    def _frames(self) -> Iterator[types.FrameType]:
        """The observed frames, innermost first."""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.root:
            if is_rewritten(code := frame.f_code) and not code.co_filename.startswith(
                hooks.PACKAGE
            ):
                yield frame
            frame = frame.f_back

    def _source(self, frame: types.FrameType) -> Source:
        code = frame.f_code
        key = (id(code), frame.f_lasti)
        if key not in self._sources:
            self._sources[key] = Source.at(code.co_filename, frame.f_lineno or 0, code.co_qualname)
            self.keep(code)
        return self._sources[key]

    def stack(self) -> tuple[Source, ...]:
        """The lines that led here, outermost first. Torch's count only if there are no others."""
        frames = list(self._frames())
        shown = [frame for frame in frames if not hooks.is_torch(frame.f_code)]
        shown = shown or [f for f in frames if f.f_code.co_name == "forward"][:1] or frames[:1]
        return tuple(self._source(frame) for frame in reversed(shown))

    def source(self) -> Source | None:
        return next((self._source(f) for f in self._frames() if not hooks.is_torch(f.f_code)), None)

    def caller(self, depth: int) -> types.FrameType:
        """What `sys._getframe(depth - 1)` would give in the observed code without the capture."""
        frame = found = sys._getframe(1)
        while depth and frame.f_back is not None:
            frame = frame.f_back
            if not frame.f_code.co_filename.startswith(hooks.PACKAGE):
                found, depth = frame, depth - 1
        return found
