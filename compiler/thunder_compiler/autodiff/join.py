"""Runs a compiled forward, and gives its results their place in autograd's graph."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_compiler.autodiff import replay, rerun
from thunder_compiler.autodiff.autocast import Narrowing
from thunder_compiler.autodiff.graph import INPUT, Port
from thunder_compiler.autodiff.hooks import repeating_first_call
from thunder_compiler.autodiff.tape import Leaf, Segment, Tape, View
from thunder_compiler.errors import CheckFailed
from thunder_compiler.ir import TensorType, Trace, Value, map_values
from thunder_compiler.torch_private import ambient, autograd
from thunder_compiler.torch_private.distributed import WRAPPERS, arrived

Tensor = torch.Tensor


class Escaped(Exception):
    """The forward has run, so the call must not run again. The cause is for the caller."""


@dataclass
class Backward:
    """A compiled segment. `run` empties its one argument, a list of what was saved and the seeds.

    Positions count through the call's inputs and then the forward's results. `watched` is saved
    only so that autograd notices a change in place, as it does in eager.
    """

    run: Callable[[list[Any]], Sequence[Tensor]] | None
    tensors: list[int]
    types: list[TensorType]
    numbers: list[tuple[int, int]]  # where among the saved, and the position
    watched: list[int]
    is_narrowed: Narrowing


_UNRECORDED = Backward(None, [], [], [], [], Narrowing(()))


class Joined:
    """The callable of a program that needs gradients."""

    def __init__(
        self,
        computation: Trace,
        tape: Tape,
        forward: Callable[..., Sequence[Any]],
        backwards: dict[Segment, Backward],
    ) -> None:
        self.tape, self.forward, self.backwards = tape, forward, backwards
        self.inputs = computation.inputs
        self.count = len(computation.outputs)
        self.values = [*computation.outputs, *tape.bases]
        self.carriers = {port: i for i, port in enumerate(tape.ports) if port}
        exits = {port for segment in tape.segments for port in segment.exits}
        exits.update(step.parent for step in tape.steps if isinstance(step, View))
        self.differentiable = [port.slot for port in exits if port.node == INPUT]
        self.plan = rerun.Plan(computation, tape)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if autograd.saved_tensor_hooks() and (self.tape.first_graph or repeating_first_call.get()):
            return self._as_first_call(inputs)
        call = rerun.Call(self.plan, inputs)
        was_enabled = torch.is_grad_enabled()
        try:
            ambient.set_grad_enabled(False)
            made = self.forward(*inputs)
            ambient.set_grad_enabled(True)
            try:
                call.note_versions()
                return self._attach(call, inputs, made)
            except Exception as error:
                raise Escaped from error
        finally:
            ambient.set_grad_enabled(was_enabled)

    def _as_first_call(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """A checkpoint around this call needs the same tensors saved when it runs it again.

        The first call saved eager's. So do all calls, until the last of those has been let go.
        """
        try:
            with self.tape.first_graph.extended():
                found = replay.Replay(self.tape, self.inputs, inputs).results(self.values)
        except CheckFailed:
            raise
        except Exception as error:
            raise Escaped from error
        return tuple(found[: self.count])

    def _carrier(self, port: Port, made: Sequence[Any]) -> Tensor:
        """Autograd refuses writes into a view that a Function returns."""
        tensor = made[self.carriers[port]].detach()
        return tensor.view_as(tensor) if port in self.tape.read_only else tensor

    def _attach(
        self, call: rerun.Call, inputs: Sequence[Any], made: Sequence[Any]
    ) -> tuple[Any, ...]:
        results, everything = list(made[: len(self.values)]), (*inputs, *made)
        held = {Port(INPUT, i): call.old[i] for i in self.tape.rebased.values()}
        views: dict[Value, Any] = {}

        def at(port: Port) -> Tensor:
            return held[port] if port in held else inputs[port.slot]

        for position in self.differentiable:  # the call itself may have asked for a gradient
            if not inputs[position].requires_grad:
                inputs[position].requires_grad_()
        for step in self.tape.steps:
            if isinstance(step, Segment):
                outputs = tuple(
                    self._carrier(port, made) if port in self.carriers else _stand_in(seed)
                    for port, seed in zip(step.entries, (v.tensor for v in step.seeds), strict=True)
                )
                payload = (call, step, self.backwards.get(step, _UNRECORDED), everything, outputs)
                # A node may lead nowhere, but autograd makes one only for an operand that needs it.
                operands = [*map(at, step.exits)] or [torch.zeros((), requires_grad=True)]
                outputs = _apply_compiled(payload, *operands)
                for port, output in zip(step.entries, outputs, strict=True):
                    held[port] = output
                    if port in self.tape.rebased:
                        held[port] = _overwritten(inputs[self.tape.rebased[port]], output)
            elif isinstance(step, View):
                views[step.source] = at(step.parent)
                held[step.port] = _view(step, views)
            elif isinstance(step, Leaf):
                index = self.carriers.get(step.port)
                leaf = _stand_in(step.type) if index is None else made[index].detach()
                held[step.port] = leaf.requires_grad_()
        for i, own in enumerate(self.tape.ports):
            if own:
                results[i] = at(own)
            elif i in self.tape.constants:
                results[i] = results[i].detach()
        for i, port in self.tape.cut_views.items():
            results[i] = _cut_view(at(port), results[i])
        return tuple(results[: self.count])


def _cut_view(base: Tensor, like: Tensor) -> Tensor:
    with torch.no_grad():
        return base.as_strided(like.shape, like.stride(), like.storage_offset())


def _stand_in(type: TensorType) -> Tensor:
    """Carries a gradient from one segment to another, and holds one element."""
    return _empty(TensorType(type.shape, (0,) * type.ndim, type.dtype, type.device))


def _view(step: View, views: dict[Value, Any]) -> Tensor:
    for op in step.ops:
        if op.outputs[0] not in views:
            args, kwargs = map_values(views.__getitem__, (op.args, op.kwargs))
            replay.bind(op.result, replay.call(op, args, kwargs), views)
    return views[step.value]


class Compiled(torch.autograd.Function):
    """One segment of one call. Its outputs have been computed already."""

    @staticmethod
    def forward(ctx: Any, payload: Any, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.segment, backward, everything, outputs = payload
        ctx.backward = backward
        ctx.numbers = [(where, everything[i]) for where, i in backward.numbers]
        ctx.save_for_backward(*[everything[i] for i in backward.tensors + backward.watched])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, segment, backward = ctx.call, ctx.segment, ctx.backward
        if segment.spent:
            raise RuntimeError(rerun.SPENT)
        if WRAPPERS:  # the result of an asynchronous collective
            grads = tuple(grad if grad is None else arrived(grad) for grad in grads)
        arguments: list[Any] = []
        if segment.keeps or backward.tensors or backward.watched:  # else it can run again and again
            arguments += map(_as_typed, ctx.saved_tensors, backward.types)
        if not autograd.graph_is_kept():
            autograd.release_saved(ctx)
            ctx.call = None
        if not segment.exits or (segment.custom is None and all(grad is None for grad in grads)):
            return (None,) * len(ctx.needs_input_grad)
        # Neither a dispatch mode nor autocast reaches into a kernel.
        changed = ambient.dispatch_modes() or (ambient.any_autocast() and backward.is_narrowed())
        needs_nodes = torch.is_grad_enabled() or (changed and call and call.inputs)
        if backward.run and not needs_nodes and _suits(segment, grads):
            for where, number in ctx.numbers:
                arguments.insert(where, number)
            arguments += grads if segment.custom else map(_as_seed, grads, segment.seeds)
            try:
                with contextlib.nullcontext() if segment.custom else ambient.no_autocast():
                    found = iter(backward.run(arguments))
                return None, *[value and next(found) for value in segment.grads]
            except CheckFailed:
                pass
        if call is None:
            raise RuntimeError(rerun.SPENT)
        return None, *autograd.apart_from_engine(
            lambda: replay.gradients(call.graph, segment, grads)
        )


_apply_compiled = autograd.bare_apply(Compiled)


class Overwritten(torch.autograd.Function):
    """Gives an input, which holds its new elements already, the history of those."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, new: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad


def _overwritten(tensor: Tensor, new: Tensor) -> Tensor:
    with autograd.keeping_version(tensor):  # the forward has advanced it
        return Overwritten.apply(tensor, new)


def _suits(segment: Segment, grads: Sequence[Tensor | None]) -> bool:
    return segment.custom is not None or all(
        port not in segment.needed if grad is None else autograd.is_plain(grad)
        for port, grad in zip(segment.entries, grads, strict=True)
    )


def _as_seed(grad: Tensor | None, seed: Value) -> Tensor:
    return _empty(seed.tensor).zero_() if grad is None else _as_typed(grad, seed.tensor)


def _as_typed(tensor: Tensor, type: TensorType) -> Tensor:
    """Kernels trust their types. A gradient, or what an unpack hook gives, has any strides."""
    if tensor.shape != type.shape or tensor.dtype is not type.dtype or tensor.device != type.device:
        raise RuntimeError(
            f"a tensor that was saved for the backward as {type} is now {TensorType.of(tensor)}"
        )
    if tensor.stride() == type.strides:
        return tensor
    if all(type.strides):
        return _empty(type).copy_(tensor.detach())
    new, once = _empty(type), tuple(slice(None if stride else 1) for stride in type.strides)
    new[once] = tensor.detach()[once]
    return new


def _empty(type: TensorType) -> Tensor:
    return torch.empty_strided(type.shape, type.strides, dtype=type.dtype, device=type.device)
