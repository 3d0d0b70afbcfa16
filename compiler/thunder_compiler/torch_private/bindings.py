"""The Python functions that torch generates from the schemas of its operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from thunder_compiler.torch_private import traits
from thunder_compiler.torch_private.operators import operator_name

# Beside the pointwise operators: those whose function takes the schema's arguments as they are.
_REGULAR = frozenset(
    """
    mm bmm addmm baddbmm mv dot convolution cat stack sum mean amax amin argmax argmin any all
    cumsum flip roll tril triu gather index_select embedding index_copy index_add index_fill
    scatter scatter_add _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
    native_layer_norm native_batch_norm native_group_norm constant_pad_nd sort topk
    _scaled_dot_product_flash_attention_for_cpu
    """.split()
)
# Their functions are written by hand, or have other signatures that come first.
_IRREGULAR = frozenset(["where", "clone", "fill", "zero", "ldexp", "polygamma"])


@functools.cache
def python_binding(operator: Any) -> tuple[str, Callable[..., Any]] | None:
    """Returns how a `TorchCall` would spell this operator, and its function."""
    name = operator_name(operator)
    stem = name.removesuffix("_")
    if operator.namespace != "aten" or traits.out_arguments(operator):
        return None
    if name in ("copy_", "zero_"):
        return f".{name}", getattr(torch.Tensor, name)
    if stem in _IRREGULAR or not (stem in _REGULAR or traits.is_pointwise(operator)):
        return None
    function: Any = getattr(torch._C._VariableFunctions, name, None)
    if function is getattr(torch, name, None) and function is not None:
        return f"torch.{name}", function
    method = getattr(torch._C.TensorBase, name, None) if name != stem else None
    return (f".{name}", method) if method else None
