"""The seeds of attention's dropout, whose device is not the trace's to fix.

Memory-efficient attention returns them on the CPU, but on the GPU while a CUDA graph is captured.
Its backward takes them to be where the forward would put them at that moment.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from thunder_compiler.executors.gpu.first_run import is_capturing
from thunder_compiler.ir import Op, TorchCall, Value
from thunder_compiler.torch_private.operators import bind, schema

_NAMES = ("philox_seed", "philox_offset")
_FORWARDS = ("_scaled_dot_product_efficient_attention", "_efficient_attention_forward")
_BACKWARDS = ("_scaled_dot_product_efficient_attention_backward", "_efficient_attention_backward")


def among(ops: Iterable[Op]) -> set[Value]:
    """Returns the seeds that the operations make or read, at any level."""
    seeds = set()
    for op in ops:
        if not op.is_aten:
            seeds |= among(op.parts)
        elif op.name in _FORWARDS:
            results = zip(schema(op.target).returns, op.result, strict=True)
            seeds.update(value for spec, value in results if spec.name in _NAMES)
        elif op.name in _BACKWARDS:
            seeds.update(map(bind(op.target, op.args, op.kwargs).__getitem__, _NAMES))
    return seeds


def fetched_where_read(ops: Iterable[Op]) -> Iterator[Op]:
    """Lets a backward that is not captured follow a forward that was."""
    for op in ops:
        is_backward = op.is_aten and op.name in _BACKWARDS
        if is_backward and bind(op.target, op.args, op.kwargs)["dropout_p"] != 0:
            call = TorchCall(op.name, "", functools.partial(_backward, op.target))
            yield op.replace(target=call, parts=(op,))
        else:
            yield op


def _backward(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_capturing():
        pairs = zip(schema(operator).arguments, args, strict=False)
        args = tuple(x.cpu() if spec.name in _NAMES else x for spec, x in pairs)
    return operator(*args, **kwargs)
