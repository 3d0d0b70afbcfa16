"""Autograd's nodes, and the state of its engine."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

Node = Any
Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
graph_is_kept: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def sequence_number(node: Node) -> int:
    """A thread numbers its nodes as it makes them. The engine runs the latest first."""
    return node._sequence_nr()


def expected_gradients(node: Node) -> list[Any]:
    """The `shape`, `dtype` and `device` of each gradient that the node takes."""
    return node._input_metadata


def is_accumulator(node: Node) -> bool:
    return type(node) is torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def is_written_in_python(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def node_class(function: type[torch.autograd.Function]) -> type:
    """The class of the `ctx` that a custom Function gets."""
    return function._backward_cls  # type: ignore[attr-defined]


def release_saved(ctx: Any) -> None:
    """Drop the node's saved tensors now, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def saved_tensor_hooks() -> Hooks | None:
    """The pack and unpack hooks that are in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes this one to be a view of."""
    return tensor._base


def hooks_on(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


_UNUSUAL = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(torch._C._parse_dispatch_key(name))
        for name in (
            "Batched Conjugate FuncTorchBatched FuncTorchGradWrapper Functionalize Negative Python"
            " ZeroTensor"
        ).split()
    ),
)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a gradient's elements are simply in its memory. Under `vmap` they are not."""
    return tensor.layout is torch.strided and not (torch._C._dispatch_keys(tensor) & _UNUSUAL).raw_repr()


no_autocast = torch._C._DisableAutocast

# The same as `hooks_on`, for a guard.
HOOKS_ON = "bool({0}._backward_hooks or {0}._post_accumulate_grad_hooks)"


def has_hook(tensor: torch.Tensor, handle: Any) -> bool:
    return handle.id in (tensor._backward_hooks or ())


def to_save(ctx: Any) -> tuple[Any, ...]:
    """What a custom Function's forward has passed to `save_for_backward`."""
    return ctx.to_save or ()


run_engine = torch.autograd.graph._engine_run_backward
