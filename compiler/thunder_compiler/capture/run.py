"""Runs a call once, and turns what it did into a prologue, a computation and an epilogue."""

from __future__ import annotations

import inspect
import sys
import time
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from thunder_compiler.autodiff.tape import Tape
from thunder_compiler.capture.current import current
from thunder_compiler.capture.recording import aliasing
from thunder_compiler.capture.recording.recorder import root_of
from thunder_compiler.capture.session import GaveUp, Session
from thunder_compiler.capture.training import record_backward
from thunder_compiler.errors import Unsupported
from thunder_compiler.ir import Trace, Value
from thunder_compiler.ir.collectives import communicates
from thunder_compiler.options import Options


@dataclass
class Setting:
    """What has to be arranged around the computation each time that it runs."""

    no_grad: bool = False
    no_autocast: bool = False
    no_default_device: bool = False
    inference: bool | None = None  # None leaves the caller's mode
    random_devices: frozenset[torch.device] = frozenset()
    generators: tuple[int, ...] = ()  # positions among the inputs
    freed_grads: tuple[int, ...] = ()  # likewise: whose `.grad` goes before the computation runs
    communicates: bool = False
    writes_inputs: bool = False


@dataclass
class Capture:
    """The prologue returns the computation's inputs, and what else the epilogue needs.

    If the capture gave up there is only a prologue, with the guards that held until then.
    """

    prologue: Trace
    seconds: float
    gave_up: GaveUp | None = None
    computation: Trace | None = None
    epilogue: Trace | None = None
    tape: Tape | None = None
    checks: list[Any] = field(default_factory=list)
    era: tuple[int, int] = (0, 0)  # captures of one era make the same checks on the same data
    setting: Setting = field(default_factory=Setting)


def capture(
    fn: Any,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    make_router: Callable[[GaveUp], Any],
    keep: Callable[[Capture], None],
    history: dict[str, Any],
) -> Any:
    """Call `fn` and return its result. `keep` gets the capture, unless `fn` raised during it.

    `history` lasts from one recording of a function to the next, and shows which numbers change.
    """
    started = time.perf_counter()
    session = Session(options, make_router, history)
    inputs = (Value("args", tuple), Value("kwargs", dict))
    outer, session.root = current.router, sys._getframe()
    made = None
    try:
        current.session = session
        with session.training:
            session.watcher.start()
            args, kwargs = _read_arguments(session, fn, inputs, args, kwargs)
            session.scalars.in_arguments = False
            session.ambient.guard()
            session.reads.hold(fn, "self" if isinstance(fn, torch.nn.Module) else name)
            result = session.callee(fn)(*args, **kwargs)
            if session.active:
                with session.guarded():
                    made = _finish(session, name, inputs, result)
        return result
    finally:
        current.session, current.router, session.active = None, outer, False
        session.watcher.stop()
        if session.gave_up:
            session.containers.finish()
            made = Capture(
                Trace("prologue", inputs, tuple(session.reads.ops), ()), 0, session.gave_up
            )
        session.close()
        if made:
            made.seconds = time.perf_counter() - started
            keep(made)


def _parameter_names(fn: Any) -> tuple[str, ...]:
    if isinstance(fn, torch.nn.Module):
        fn = fn.forward
    is_bound = isinstance(fn, types.MethodType)
    code = getattr(inspect.unwrap(fn.__func__ if is_bound else fn), "__code__", None)
    return code.co_varnames[is_bound : code.co_argcount] if isinstance(code, types.CodeType) else ()


def _read_arguments(
    session: Session, fn: Any, inputs: Any, args: Any, kwargs: Any
) -> tuple[Any, Any]:
    reads, (row, named), names = session.reads, inputs, _parameter_names(fn)
    reads.guard(
        "len({0}) == {1}", (row, len(args)), "the number of arguments", "len({0})", len(args)
    )
    test = "tuple({0}) == {1}" if kwargs else "not {0}"
    reads.guard(test, (named, tuple(kwargs)), "the keyword arguments", "tuple({0})", tuple(kwargs))
    return (
        [
            reads.read("{0}[{1}]", (row, i), names[i] if i < len(names) else f"args[{i}]", arg)
            for i, arg in enumerate(args)
        ],
        {key: reads.read("{0}[{1}]", (named, key), key, arg) for key, arg in kwargs.items()},
    )


def _finish(session: Session, name: str, inputs: tuple[Value, ...], result: Any) -> Capture | None:
    recorder = session.recorder
    session.ambient.finish()
    if still_set := +session.set_variables:
        raise Unsupported(f"the call sets the context variable {next(iter(still_set)).name}")
    for callback in session.at_finish:
        callback()
    session.distributed.finish()
    session.loose.sizes.clear()  # a result may have any shape
    rebuilder = session.writes.finish(result)
    tape = record_backward(recorder, rebuilder.real_results)
    if tape is not None and session.reads.is_overwritten("shape"):
        raise Unsupported("the call needs gradients, and changes the shape of an input in place")
    session.saved_numbers.finish()
    session.positions.finish(rebuilder.real_results)
    freed_grads = session.training.grads_to_free()  # before aliasing shifts the operations
    aliasing.finish(session)
    session.containers.finish()
    session.reads.finish()
    if not session.active:
        return None
    handed_on = (tuple(recorder.arguments), tuple(rebuilder.kept))
    return Capture(
        Trace("prologue", inputs, tuple(session.reads.ops), handed_on),
        0,
        computation=Trace(
            name, tuple(recorder.inputs), tuple(recorder.ops), tuple(rebuilder.results)
        ),
        epilogue=rebuilder.trace(),
        tape=tape,
        checks=recorder.checks,
        era=session.scalars.era(),
        setting=_setting(session, rebuilder.real_results, tape, freed_grads),
    )


def _setting(
    session: Session, results: list[Any], tape: Tape | None, freed_grads: tuple[int, ...]
) -> Setting:
    recorder, ambient = session.recorder, session.ambient
    fresh = [
        x
        for x in results
        if isinstance(x, torch.Tensor) and root_of(recorder.value_of(x)) not in recorder.inputs
    ]
    modes = {x.is_inference() for x in fresh}
    if len(modes) > 1:
        raise Unsupported("some results are made in inference mode, and some are not")
    any_requires_grad = any(x.requires_grad for x in recorder.input_tensors.values())
    return Setting(
        no_grad=ambient.grad_enabled and any_requires_grad and tape is None,
        no_autocast=ambient.autocast,
        no_default_device=ambient.default_device,
        inference=next((mode for mode in modes if mode != ambient.inference), None),
        freed_grads=freed_grads,
        communicates=communicates(recorder.ops),
        writes_inputs=not recorder.written.isdisjoint(recorder.input_tensors),
        random_devices=frozenset(recorder.random_devices),
        generators=tuple(map(recorder.inputs.index, recorder.generators)),
    )
