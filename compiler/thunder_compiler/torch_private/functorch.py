"""The insides of torch.func."""

from typing import Any

import torch
from torch._functorch import eager_transforms, vmap
from torch.utils import _pytree

_C = torch._C._functorch

# Each takes the function to transform first, and calls it.
VMAP = vmap.vmap_impl
GRAD = eager_transforms.grad_and_value_impl
JVP = eager_transforms._jvp_with_argnums
VJP = eager_transforms._vjp_with_argnums

is_wrapped = _C.is_functorch_wrapped_tensor


def physical(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that operators really run on, beneath the levels of all transforms."""
    while is_wrapped(tensor):
        tensor = _C.get_unwrapped(tensor)
    return tensor


def is_tree_node(thing: Any) -> bool:
    """Tells whether a transform takes the object apart."""
    return type(thing) in _pytree.SUPPORTED_NODES
