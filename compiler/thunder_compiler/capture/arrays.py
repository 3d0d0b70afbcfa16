"""NumPy arrays from outside. One that is turned into a tensor is an input like any other."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy
import torch

from thunder_compiler.capture import inspection, natives
from thunder_compiler.capture.substitutes import substitute
from thunder_compiler.errors import Unsupported

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session


def _is_outside_array(session: Session, thing: Any) -> bool:
    return type(thing) is numpy.ndarray and session.reads.is_outside(thing)


def _as_input(session: Session, array: numpy.ndarray) -> torch.Tensor:
    session.reads.probe(array, "{0}.flags.writeable", array.flags.writeable)
    ref = session.reads.ref(array)
    if ref is None or not array.flags.writeable or array.dtype.kind not in "biufc":
        raise Unsupported("a tensor is made from a NumPy array that is read-only or not numeric")
    if any(stride < 0 for stride in array.strides):
        raise Unsupported("a tensor is made from a NumPy array with negative strides")
    with session.recorder.paused():
        tensor = torch.from_numpy(array)
    return session.reads.read("{1}({0})", (ref, torch.from_numpy), ref.name, tensor)


def _register_conversion(fn: Any, copies: bool) -> None:
    @substitute(fn)
    def convert(session: Session, *args: Any, **options: Any) -> Any:
        if len(args) != 1 or not _is_outside_array(session, args[0]):
            return natives.call(session, fn, *args, **options)
        if options.keys() - {"dtype", "device"} or session.ambient.default_device:
            raise Unsupported(f"{fn.__name__} takes a NumPy array together with unusual options")
        tensor = _as_input(session, args[0])
        dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or "cpu"
        return session.call(torch.Tensor.to, tensor, device=device, dtype=dtype, copy=copies)


_register_conversion(torch.from_numpy, copies=False)
_register_conversion(torch.as_tensor, copies=False)
_register_conversion(torch.tensor, copies=True)


@substitute(numpy.ndarray.__len__)
def _length(session: Session, array: numpy.ndarray) -> int:
    session.reads.probe(array, "{0}.shape", array.shape)
    return len(array)


@substitute(numpy.ndarray.__getitem__)
def _element(session: Session, array: numpy.ndarray, index: Any) -> Any:
    positions = index if type(index) is tuple else (index,)
    is_element = len(positions) == array.ndim and all(type(i) is int for i in positions)
    is_unchanged = not session.recorder.written.intersection(session.recorder.input_tensors)
    ref = session.reads.ref(array)
    if not (ref and is_element and is_unchanged and array.dtype.kind in "biufc"):
        return inspection.pure(session, numpy.ndarray.__getitem__, array, index)
    inspection.inspect(session, index)
    session.reads.probe(array, "{0}.shape", array.shape)
    return session.reads.read("{0}[{1}]", (ref, index), f"{ref.name}[{index}]", array[index])
