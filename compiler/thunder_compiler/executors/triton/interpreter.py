"""Runs kernels under `TRITON_INTERPRET=1`, with what Triton's interpreter lacks or gets wrong."""

import dataclasses
import threading
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from thunder_compiler.executors.triton.operations import LIBDEVICE
from thunder_compiler.ir import prims

_lock = threading.Lock()  # the interpreter keeps its state in globals


def complete(namespace: dict[str, Any]) -> None:
    """Adds libdevice, and reductions that the interpreter would do one element at a time."""
    library = {name: _on_torch(getattr(prims, name.replace("rint", "round"))) for name in LIBDEVICE}
    namespace["libdevice"] = types.SimpleNamespace(**library)
    namespace["range"], namespace["opaque"] = _range, int
    namespace["amax"] = _on_torch(lambda x: x.amax(1))
    namespace["amin"] = _on_torch(lambda x: x.amin(1))


def launch(kernel: Any, programs: int, args: list[Any]) -> None:
    args = [arg if isinstance(arg, torch.Tensor) else _scalar(arg) for arg in args]
    builder = interpreter.interpreter_builder
    with _lock, np.errstate(all="ignore"):
        cast, operate = _rounding(builder.cast_impl), _typed(builder.binary_op)
        options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
        with mock.patch.multiple(
            builder, cast_impl=cast, binary_op=operate, create_assert=_assert, options=options
        ):
            kernel[(programs,)](*args)


def _assert(condition: Any, message: str) -> None:
    """Asserts on the elements. The interpreter's own assertion looks only at the handle."""
    if not condition.data.all():
        raise RuntimeError(f"device-side assert triggered: {message}")


def _range(*bounds: Any) -> range:
    """With NumPy 2.4, the interpreter cannot loop up to a number that is no constant."""
    return range(*(x.handle.data.item() if isinstance(x, tl.tensor) else x for x in bounds))


def _scalar(number: float) -> Any:
    ours, theirs = (np.float64, tl.float64) if isinstance(number, float) else (np.int64, tl.int64)
    return tl.tensor(interpreter.TensorHandle(np.array([number], ours), theirs), theirs)


def _on_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def run(*operands: Any) -> Any:
        tensors = (torch.from_numpy(np.array(x.handle.data)) for x in operands)
        data = function(*torch.broadcast_tensors(*tensors)).numpy()
        first = operands[0]
        is_block = any(x.type.is_block() for x in operands)
        type = tl.block_type(first.dtype, list(data.shape)) if is_block else first.dtype
        return tl.tensor(dataclasses.replace(first.handle, data=data), type)

    return run


def _rounding(cast: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps a cast so that it rounds to bfloat16 as a GPU does. The interpreter truncates."""

    def run(source: Any, target: Any) -> Any:
        pair = (source.dtype.scalar, target.scalar)
        if pair == (tl.float32, tl.bfloat16):
            data = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16)
        elif pair == (tl.bfloat16, tl.float32):
            data = torch.from_numpy(np.array(source.data)).view(torch.bfloat16).float()
        else:
            return cast(source, target)
        return interpreter.TensorHandle(data.numpy(), target.scalar)

    return run


def _typed(operate: Callable[..., Any]) -> Callable[..., Any]:
    """The interpreter gives a comparison its operands' type, which shows when it is broadcast."""

    def run(*args: Any) -> Any:
        result = operate(*args)
        return dataclasses.replace(result, dtype=tl.int1) if result.data.dtype == bool else result

    return run
