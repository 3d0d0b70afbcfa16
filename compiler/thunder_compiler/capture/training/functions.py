"""Custom autograd Functions inside a captured call.

The forward is traced. So is the backward, if it runs inside the call. If it runs later it may
read or change anything, so it stays Python, and gets a `ctx` that holds what its forward left.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Function

from thunder_compiler.autodiff.graph import Graph
from thunder_compiler.autodiff.tape import Applied
from thunder_compiler.capture.current import current, observed
from thunder_compiler.capture.kinds import ATOMS
from thunder_compiler.capture.python.attributes import get_attribute
from thunder_compiler.capture.recording.recorder import tensors_in
from thunder_compiler.capture.recording.training import link_of
from thunder_compiler.capture.substitution import substitute
from thunder_compiler.errors import Unsupported
from thunder_compiler.ir import Value
from thunder_compiler.torch_private import autograd
from thunder_compiler.torch_private.ambient import in_functorch
from thunder_compiler.torch_private.distributed import is_own_node, spec_of

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session

Tensor = torch.Tensor
_APPLY = vars(Function)["apply"]
_OURS = "_thunder"  # the attribute of a ctx that holds what cannot be read back from it


@substitute(getattr(_APPLY, "__func__", _APPLY))  # it is written in C from torch 2.14 on
def _apply(session: Session, cls: type[Function], *args: Any, **kwargs: Any) -> Any:
    if getattr(cls, "boxed_grads_call", False) or kwargs:
        raise Unsupported(f"{cls.__name__} takes keywords or boxed gradients")
    if in_functorch():
        raise Unsupported(f"{cls.__name__} is applied under a torch.func transform")
    if any(spec_of(x) for x in args if isinstance(x, Tensor)):
        raise Unsupported(f"{cls.__name__} is given a DTensor", "Pass it `x.to_local()`.")
    recorder = session.recorder
    arguments = [(recorder.value_of(x), link_of(x)) for x in args if isinstance(x, Tensor)]
    origin = recorder.new_origin(cls.__name__)
    result = _APPLY.__get__(None, _observed_class(cls))(*args)
    outputs = result if isinstance(result, tuple) else (result,)
    node = next((x.grad_fn for x in outputs if _is_made_by(x, cls)), None)
    if node is not None and session.active:
        with session.guarded(False):
            notes = vars(node).pop(_OURS)
            if any(spec_of(x) for x in tensors_in((outputs, notes["saved"], vars(node)))):
                raise Unsupported(
                    f"{cls.__name__} makes a DTensor", "Make it outside the Function."
                )
            made = [
                (recorder.value_of(x), x.requires_grad) if isinstance(x, Tensor) else (None, False)
                for x in outputs
            ]
            is_tensor = [isinstance(x, Tensor) for x in args]
            backward = _Backward(cls, node, is_tensor, made, notes.get("materialize", True))
            saved, attributes = _convert(session, ([*notes["saved"]], vars(node)), cls)
            applied = Applied(cls.__name__, backward, arguments, made, saved, attributes, origin)
            session.training.applied[node] = (len(recorder.ops), applied)
            recorder.origins_by_node[autograd.sequence_number(node)] = origin
    return result


def library_nodes(session: Session, graph: Graph) -> list[autograd.Node]:
    """The nodes of `torch.library` operators: Functions that the dispatcher has applied unseen."""
    training, found = session.training, []
    for node in graph.nodes:
        if autograd.is_written_in_python(node) and node not in training.applied:
            setup = autograd.library_setup(node)
            is_noted = autograd.sequence_number(node) in training.library_calls
            if setup and is_noted and not is_own_node(node):
                outside = inspect.getclosurevars(setup)
                reached = (*outside.nonlocals.values(), *outside.globals.values())
                if not all(isinstance(thing, types.ModuleType) for thing in reached):
                    raise Unsupported(
                        f"the setup_context of {node.name()} reads variables from outside",
                        "Pass what it needs as arguments of the operator.",
                    )
                found.append(node)
    return found


def note_library_node(session: Session, node: autograd.Node) -> None:
    """From here on it is like any other custom Function."""
    training, cls = session.training, autograd.function_of(node)
    op = training.library_calls[autograd.sequence_number(node)]
    tensors = [value for value in op.inputs if value.is_tensor]
    arguments = list(zip(tensors, training.links.pop(op), strict=True))
    is_tensor = [isinstance(arg, Value) and arg.is_tensor for arg in op.args]
    is_tensor += [False] * (len(node.needs_input_grad) - len(is_tensor))
    made = [
        (value, value.tensor.dtype.is_floating_point or value.tensor.dtype.is_complex)
        if value and value.is_tensor
        else (None, False)
        for value in (op.result if isinstance(op.result, tuple) else [op.result])
    ]
    saved, attributes = _convert(session, ([*node.saved_tensors], vars(node)), cls)
    backward = _Backward(cls, node, is_tensor, made, materialize=True)
    backward.detached = [x is not None and not x.requires_grad for x in node.saved_tensors]
    applied = Applied(op.name, backward, arguments, made, saved, attributes, op.origin)
    ops = session.recorder.ops
    last = max(i for i, other in enumerate(ops) if other.origin is op.origin)
    training.applied[node] = (last + 1, applied)


@contextlib.contextmanager
def observing(session: Session, nodes: Sequence[autograd.Node]) -> Iterator[None]:
    """Has the engine call the backward of these library nodes under the capture."""
    for node in nodes:
        backward = get_attribute(session, autograd.function_of(node), "backward")
        node.apply = functools.partial(observed(backward), node)
    try:
        yield
    finally:
        for node in nodes:
            del node.apply


def _is_made_by(x: Any, cls: type[Function]) -> bool:
    return isinstance(x, Tensor) and type(x.grad_fn) is autograd.node_class(_observed_class(cls))


def _observed_class(cls: Any) -> type[Function]:
    """A subclass through which torch's C++ calls the methods of `cls` under the capture."""
    if "_thunder_observed" in vars(cls):
        return vars(cls)["_thunder_observed"]
    separate = cls.setup_context is not Function.setup_context

    def call(name: str, *args: Any) -> Any:
        session = current.session
        if session is None or not session.active:
            return getattr(cls, name)(*args)
        return session.call(get_attribute(session, cls, name), *args)

    def fill(name: str, ctx: Any, *args: Any) -> Any:
        result = call(name, ctx, *args)
        vars(ctx).setdefault(_OURS, {})["saved"] = autograd.to_save(ctx)
        return result

    def set_materialize_grads(ctx: Any, value: bool) -> None:
        vars(ctx).setdefault(_OURS, {})["materialize"] = ctx.materialize_grads = value

    methods: dict[str, Any] = {
        "forward": functools.partial(call if separate else fill, "forward"),
        "backward": functools.partial(call, _backward_name(cls)),
        "vjp": Function.vjp,
    }
    functools.update_wrapper(methods["forward"], cls.forward)
    if separate:
        methods["setup_context"] = functools.partial(fill, "setup_context")
    subclass = type(cls)(cls.__name__, (cls,), {k: staticmethod(fn) for k, fn in methods.items()})
    autograd.node_class(subclass).set_materialize_grads = set_materialize_grads
    cls._thunder_observed = subclass
    return subclass


def _backward_name(cls: type[Function]) -> str:
    return "vjp" if cls.vjp is not Function.vjp else "backward"


def _convert(session: Session, thing: Any, cls: type) -> Any:
    """What a forward has left on its ctx, with values for all that may differ between calls."""
    kind = type(thing)
    if isinstance(thing, Tensor):
        return session.recorder.value_of(thing)
    if kind in ATOMS:
        return session.scalars.operand(thing)
    if ref := session.reads.ref(thing):
        return session.recorder.pass_in(ref) if isinstance(ref, Value) else thing
    if kind is dict:
        return {key: _convert(session, item, cls) for key, item in thing.items()}
    if kind is list or kind is tuple:
        return kind([_convert(session, item, cls) for item in thing])
    raise Unsupported(
        f"{cls.__name__} keeps a {kind.__name__} on its ctx",
        "Keep only tensors, numbers, text, containers of those, and objects from outside the call.",
    )


class _Backward:
    """Calls a Function's backward, and gives one gradient for each of its tensor arguments."""

    def __init__(
        self,
        cls: type[Function],
        node: autograd.Node,
        is_tensor: Sequence[bool],
        outputs: Sequence[tuple[Value | None, bool]],
        materialize: bool,
    ) -> None:
        self.cls, self.needs, self.is_tensor = cls, node.needs_input_grad, is_tensor
        self.types = [value.tensor if value and materialize else None for value, _ in outputs]
        self.detached: list[bool] = []  # an unobserved `setup_context` may detach what it saves

    def __call__(self, grads: Any, saved: Any, attributes: dict[str, Any]) -> tuple[Any, ...]:
        saved = [x.detach() if cut else x for x, cut in itertools.zip_longest(saved, self.detached)]
        ctx = types.SimpleNamespace(
            saved_tensors=tuple(saved), needs_input_grad=self.needs, **attributes
        )
        grads = [
            torch.zeros(t.shape, dtype=t.dtype, device=t.device) if t and grad is None else grad
            for grad, t in zip(grads, self.types, strict=True)
        ]
        found = getattr(self.cls, _backward_name(self.cls))(ctx, *grads)
        found = found if isinstance(found, tuple) else (found,)
        name, count = f"{self.cls.__name__}Backward", len(self.needs)
        if len(found) < count or any(grad is not None for grad in found[count:]):
            raise RuntimeError(
                f"function {name} returned an incorrect number of gradients "
                f"(expected {count}, got {len(found)})"
            )
        pairs = list(zip(found, self.is_tensor, strict=False))
        if any(grad is not None and not is_tensor for grad, is_tensor in pairs):
            raise RuntimeError(f"function {name} returned a gradient for what was not a tensor")
        return tuple(grad for grad, is_tensor in pairs if is_tensor)
