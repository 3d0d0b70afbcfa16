"""Keeps a Python function of torch's as one operation, where an executor implements it.

Otherwise a trace holds only the C functions that `F.layer_norm` or `F.softmax` calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_compiler.capture.session import Session
from thunder_compiler.ir import Op, TorchCall, Value, effects

_LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device)


def keeping_whole(session: Session, fn: Callable[..., Any], observed: Any) -> Any:
    """Wraps `observed`, which the capture calls in place of `fn`, to record one operation."""
    if any(fn in executor.whole_functions for executor in session.options.executors):
        return functools.partial(_call, session, fn, observed)
    return observed


def _call(session: Session, fn: Any, observed: Any, /, *args: Any, **kwargs: Any) -> Any:
    start = len(session.recorder.ops)
    out = observed(*args, **kwargs)
    if session.status.active and session.global_state.is_plain():
        with session.guarded():
            if op := _operation(session, fn, session.recorder.ops[start:], args, kwargs, out):
                session.recorder.ops[start:] = [op]
    return out


def _operation(
    session: Session, fn: Any, calls: list[Op], args: Any, kwargs: dict[str, Any], out: Any
) -> Op | None:
    """Returns the call as one operation, or None unless it only computes new tensors."""

    def convert(thing: Any) -> Any:
        if type(thing) in _LITERALS:
            return session.scalars.operand(thing) if type(thing) in (int, float) else thing
        if type(thing) in (tuple, list, torch.Size):
            return (list if type(thing) is list else tuple)(map(convert, thing))
        if isinstance(thing, torch.Tensor) and (value := session.recorder.known(thing)):
            return value
        raise LookupError

    parts = tuple(part for call in calls for part in call.parts or (call,))
    if not parts or not all(part.is_aten and not effects.is_writing(part) for part in parts):
        return None
    try:
        named = {key: convert(arg) for key, arg in kwargs.items()}
        op = Op(TorchCall(fn.__name__, "", fn), convert(args), named, convert(out), parts=parts)
    except LookupError:
        return None
    made = {value for part in parts for value in part.outputs}
    read = {value for part in parts for value in part.inputs}
    results = op.result if type(op.result) in (tuple, list) else [op.result]
    is_new = all(x is None or (type(x) is Value and x in made) for x in results)
    if not is_new or len(set(op.outputs)) < len(op.outputs) or not read <= made | {*op.inputs}:
        return None
    # The call and its parts are one recorded call, which is how autodiff finds its gradient.
    origin = parts[-1].origin or session.recorder.new_origin(fn.__name__)
    origin.name = fn.__name__
    for each in (op, *parts):
        each.origin = origin
    return op
