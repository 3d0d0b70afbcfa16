"""New CPU tensors for kernels to fill."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from thunder_compiler.ir import TensorType
from thunder_compiler.torch_private import native


def maker(tensor: TensorType) -> tuple[Callable[..., torch.Tensor], tuple[Any, ...]]:
    """A function and its arguments, which give an uninitialized tensor of this type."""
    return native.empty_cpu, (tensor.shape, tensor.strides, tensor.dtype)


def allocator(tensor: TensorType) -> Callable[[], torch.Tensor]:
    function, args = maker(tensor)
    return partial(function, *args)
