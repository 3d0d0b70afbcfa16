"""What schemas and tags tell about an operator, and how operators relate to each other."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from thunder_compiler.torch_private.operators import operator_name

# Their results share memory with their argument, although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"])
_UNTAGGED_POINTWISE = frozenset(["copy", "fill", "zero", "masked_fill", "gelu", "floor_divide"])


@functools.cache
def is_view(operator: Any) -> bool:
    if operator.namespace != "aten":
        return False
    if operator_name(operator) in _UNDECLARED_VIEWS:
        return True
    aliases = [result.alias_info for result in operator._schema.returns]
    return bool(aliases) and all(alias and not alias.is_write for alias in aliases)


@functools.cache
def is_pointwise(operator: Any) -> bool:
    if operator.namespace != "aten":
        return False
    if operator_name(operator).removesuffix("_") in _UNTAGGED_POINTWISE:
        return True
    return torch.Tag.pointwise in (functional_variant(operator) or operator).tags


def is_seeded(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


@functools.cache
def out_arguments(operator: Any) -> tuple[str, ...]:
    return tuple(spec.name for spec in operator._schema.arguments if spec.is_out)


def _signature(operator: Any) -> list[tuple[str, str]]:
    return [(spec.name, str(spec.type)) for spec in operator._schema.arguments if not spec.is_out]


def _pure_sibling(operator: Any, name: str) -> Any:
    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if packet and operator.namespace == "aten" else ():
        other = getattr(packet, overload)
        if not other._schema.is_mutable:
            if _signature(other) == _signature(operator):
                return other
    return None


@functools.cache
def functional_variant(operator: Any) -> Any:
    """`add.Tensor` for `add_.Tensor` and for `add.out`, or None."""
    if not operator._schema.is_mutable:
        return None
    return _pure_sibling(operator, operator_name(operator).removesuffix("_"))


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Run operators at compile time, unseen by the caller's modes, autograd and autocast."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        yield
