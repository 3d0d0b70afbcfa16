"""Which products are taken from torch. Types and the processor decide, never timing."""

import torch

from thunder_compiler.executors.llvm.machine import Machine
from thunder_compiler.executors.llvm.products.winograd import LANES
from thunder_compiler.ir import Op

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


def is_product(op: Op) -> bool:
    return not op.parts and (op.target in _PRODUCTS or op.target is aten.convolution.default)


def why_not(op: Op, target: Machine) -> str | None:
    result = op.outputs[0].tensor
    if result.device.type != "cpu":
        return f"it is on {result.device}, not on the CPU"
    if not (target.cpu.startswith("znver") and target.has("avx2") and target.has("fma")):
        return "torch's libraries are tuned for this processor"
    emulated = (torch.float16,) if target.has("avx512bf16") else (torch.float16, torch.bfloat16)
    if result.dtype is not torch.float32 and result.dtype not in emulated:
        return f"torch's library is as fast for {result.dtype}"
    if any(not value.is_tensor or not value.tensor.numel for value in op.inputs + op.outputs):
        return "an operand is empty, or is not a tensor"
    if any(value.tensor.dtype is not result.dtype for value in op.inputs):
        return "its operands differ in dtype"
    if not result.is_contiguous:
        return "torch's library is as fast for this layout"
    return _why_not_convolution(op) if op.name == "convolution" else _why_not_product(op)


def _why_not_product(op: Op) -> str | None:
    if any(factor != 1 for factor in op.kwargs.values()):
        return "it has a factor `alpha` or `beta`"
    rows, columns = op.outputs[0].tensor.shape[-2:]
    if rows < 2 or columns < 16:
        return "it is too thin to fill a tile of registers"
    return None


def _why_not_convolution(op: Op) -> str | None:
    x, weight, _, stride, padding, dilation, transposed, _, groups = op.args
    filters, channels, *window = weight.tensor.shape
    images, _, *size = op.result.tensor.shape
    if transposed or groups != 1 or len(window) != 2:
        return "it takes only two-dimensional convolutions with one group"
    if window == [1, 1] and not any(padding):
        return None if size[0] * size[1] >= 32 else "its images are too small to fill a tile"
    if window != [3, 3] or set(stride) != {1} or set(dilation) != {1}:
        return "torch's library is as fast for this window and stride"
    if channels < 16 or channels % 4 or filters < 16 or filters % 2:
        return "Winograd's method needs 16 channels or more, in multiples of 4"
    used = size[0] * size[1] / ((size[0] + size[0] % 2) * (size[1] + -size[1] % LANES))
    if used < 0.6 or images * size[0] * size[1] < 48 or max(x.tensor.shape) >= 1 << 29:
        return "Winograd's method does not pay for images of this size"
    return None
