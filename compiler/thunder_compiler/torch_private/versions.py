"""Setting a version counter back, after the writes that advanced it have been undone."""

import functools
from collections.abc import Callable

import torch


def versions_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    """Returns a function that gives the tensor the version that it has now."""
    if tensor.is_inference():
        return lambda: None
    set_versions = torch._C._autograd._unsafe_set_version_counter
    return functools.partial(set_versions, (tensor,), (tensor._version,))
