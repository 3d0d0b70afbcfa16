"""Finds the operations that read elements which they also write."""

import torch

from thunder_compiler.ir import Op, Value
from thunder_compiler.passes.pure_forms import is_elementwise, written_slots
from thunder_compiler.torch_private import traits

# Like elementwise operators, these read each element before they write it.
_IN_STEP = ("cumsum", "cumprod", "sort", "tril", "triu", "_softmax", "_log_softmax")


def reads_what_it_writes(op: Op, written: list[Value]) -> bool:
    slots, roots = set(written_slots(op)), {value.root for value in written}
    read = [v for slot, v in enumerate(op.inputs) if slot not in slots and v.root in roots]
    in_step = is_elementwise(op) or op.name in _IN_STEP
    return any(_overlap(a, b, in_step) for b in read for a in written)


def _overlap(a: Value, b: Value, in_step: bool) -> bool:
    """Tells whether `b` shares elements with `a`. With `in_step`, identical views do not count."""
    if a.root is not b.root or a.tensor.numel <= 1:
        return False
    axes = [
        [pair for pair in zip(v.tensor.shape, v.tensor.strides, strict=True) if pair[0] > 1]
        for v in (a, b)
    ]
    if a.offset == b.offset and axes[0] == axes[1] and a.tensor.numel == b.tensor.numel:
        return not in_step
    if a.offset + a.tensor.extent <= b.offset or b.offset + b.tensor.extent <= a.offset:
        return False
    with traits.plain_torch():
        marks = torch.zeros(a.root.tensor.extent, dtype=torch.bool, device="cpu")
        written, read = (
            marks.as_strided(v.tensor.shape, v.tensor.strides, v.offset) for v in (a, b)
        )
        written.fill_(True)
        return bool(read.any())
