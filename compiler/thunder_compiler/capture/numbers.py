"""Finds where the run-time numbers of a torch call have gone among its ATen operations.

Torch passes a number on as a constant. It is put back only where the call is known to hand it
unchanged to one operator whose result's type does not depend on it. Anywhere else it is pinned.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch

from thunder_compiler.capture.kinds import NUMBERS, same
from thunder_compiler.ir import Op, Value, prims
from thunder_compiler.torch_private import dispatch
from thunder_compiler.torch_private.ambient import in_functorch
from thunder_compiler.torch_private.operators import schema

if TYPE_CHECKING:
    from thunder_compiler.capture.session import Session

aten = torch.ops.aten

# The operator that each of these calls goes to.
_RENAMED = {
    **{"radd": "add", "iadd": "add_", "isub": "sub_", "rmul": "mul", "imul": "mul_"},
    **{"truediv": "div", "idiv": "div_", "true_divide": "div", "divide": "div", "multiply": "mul"},
    **{"subtract": "sub", "clip": "clamp", "clip_": "clamp_", "mod": "remainder"},
    **{"where": "scalar_tensor"},
}
# Their last number is the value that they fill in.
_FILLS = frozenset(["fill", "full", "full_like", "new_full", "masked_fill", "scalar_tensor"])
_ELEMENTWISE = frozenset(["leaky_relu", "hardtanh", "elu", "softplus", "threshold", "lerp", "rsub"])
# Their derivatives do not use the number, or use it as the forward does.
_DIFFERENTIABLE = frozenset(["add", "sub", "rsub", "mul", "div", "masked_fill", "scalar_tensor"])
_SPECIAL_POWERS = (0, 1, 2, 3, -1, -2, 0.5, -0.5)  # torch computes these in other ways


def bind_numbers(
    session: Session, call: Op, parts: list[Op], numbers: list[Any], items: Any, results: Any
) -> list[Op] | None:
    """The parts with values for the numbers and `.item()`s, or None if they must be pinned."""
    if not numbers and not items:
        return parts
    if in_functorch():  # its rules may put a number anywhere
        return None
    if call.name == "setitem":
        return _bind_assigned(session, call, parts, numbers, items)
    name = _RENAMED.get(call.name, call.name)
    targets = [part for part in parts if part.is_aten and part.name == name]
    if not targets or (len(targets) > 1 and call.name != "where") or not _takes_numbers(targets[0]):
        return None
    taken = _Taken(parts, items)
    given = taken.leaves(call.args)
    named = {key: taken.leaves([arg]) for key, arg in call.kwargs.items()}
    is_fill = name.removesuffix("_") in _FILLS
    if call.name == "where":
        return _bind_where(session, call, parts, targets, given, named, items)
    if is_fill:  # any number before it is a size
        for number, _ in given[:-1]:
            session.scalars.pin(number)
        given = given[-1:]
    (target,) = targets
    differentiable = torch.is_grad_enabled() and any(x.requires_grad for x in results)
    if differentiable and (
        name.removesuffix("_") not in _DIFFERENTIABLE or call.kwargs or len(given) != 1
    ):
        return None
    if differentiable and not is_fill and type(target.args[0]) is not Value:
        return None
    binding = _Binding(session, target, results)
    new = binding.apply(given, named, is_fill)
    if new is None or binding.items != len(items):
        return None
    if differentiable and binding.values and results[0].grad_fn is not None:
        if name.endswith("_") and name[:-1] in ("mul", "div"):
            return None  # in place on a view, the node is hidden inside another
        node = dispatch.node_number(results[0].grad_fn)
        session.recorder.numbers_by_node[node] = (binding.values[0], given[0][0])
    session.training.links[new] = session.training.links.get(target, ())
    return [new if part is target else part for part in parts]


def _takes_numbers(part: Op) -> bool:
    name = part.name.removesuffix("_")
    if torch.Tag.nondeterministic_seeded in part.target.tags or name == "_foreach_pow":
        return False
    is_pointwise = torch.Tag.pointwise in part.target.tags or name in _ELEMENTWISE
    return is_pointwise or name in _FILLS or (name.startswith("_foreach_") and "norm" not in name)


def _guard_range(session: Session, number: Any, dtypes: set[torch.dtype]) -> bool:
    """Torch refuses a number that the dtype cannot hold, and a kernel would not."""
    if not session.scalars.tracked[id(number)].early:
        return True
    limits = [torch.finfo(dtype).max for dtype in dtypes if dtype.is_floating_point]
    limit = min(limits or [torch.iinfo(torch.int32 if torch.int32 in dtypes else torch.int64).max])
    return session.scalars.compute("fits", "abs({0}) <= {1}", _fits, (number, limit))


def _fits(number: float, limit: float) -> bool:
    return abs(number) <= limit


class _Taken:
    """Knows which of a call's tensors torch has taken as numbers."""

    def __init__(self, parts: list[Op], items: list[tuple[Value, Any]]) -> None:
        found = dict(items)
        self.items = {
            part.args[0]: (found[part.result], part.result)
            for part in parts
            if type(part.result) is Value and part.result in found
        }

    def leaves(self, args: Any) -> list[tuple[Any, Value | None]]:
        """Each number, with its value if it came out of a tensor."""
        found: list[tuple[Any, Value | None]] = []
        for arg in args:
            if type(arg) in NUMBERS:
                found.append((arg, None))
            elif type(arg) is Value and arg in self.items:
                found.append(self.items[arg])
            elif type(arg) in (tuple, list):
                found += self.leaves(arg)
        return found


class _Binding:
    def __init__(self, session: Session, target: Op, results: list[torch.Tensor]) -> None:
        self.session, self.target = session, target
        self.values: list[Value] = []
        self.items = 0
        self.types = {spec.name: str(spec.type) for spec in schema(target.target).arguments}
        self.dtypes = {v.tensor.dtype for v in (*target.inputs, *target.outputs) if v.is_tensor}
        self.fits = self.dtypes.isdisjoint((torch.int8, torch.uint8, torch.int16))

    def apply(self, given: list[Any], named: dict[str, list[Any]], is_fill: bool) -> Op | None:
        names, target = list(self.types), self.target
        args, kwargs, queue = list(target.args), dict(target.kwargs), list(given)
        for i, name in enumerate(names[: len(args)]):
            if name in named:
                args[i] = self._fill(args[i], name, named.pop(name), exhaust=True)
            elif not (is_fill and name == "size"):
                args[i] = self._fill(args[i], name, queue)
        for name, leaves in named.items():
            if len(leaves) == 1 and name in self.types and names.index(name) >= len(args):
                kwargs[name] = self._fill(
                    kwargs.get(name, leaves[0][0]), name, leaves, exhaust=True
                )
            elif leaves:
                return None
        return target.replace(args=tuple(args), kwargs=kwargs) if self.fits and not queue else None

    def _fill(self, arg: Any, name: str, queue: list[Any], exhaust: bool = False) -> Any:
        if type(arg) is list:
            arg = [self._fill(item, name, queue) for item in arg]
        elif type(arg) in NUMBERS:
            number, item = queue.pop(0) if queue else (None, None)
            self.fits &= same(number, arg)
            arg = self._value(number, item, name) if self.fits else arg
        self.fits &= not (exhaust and queue)
        return arg

    def _value(self, number: Any, item: Value | None, name: str) -> Any:
        scalars = self.session.scalars
        if item is None and id(number) not in scalars.tracked:
            return number
        takes_values = "number" in self.types[name] or "Tensor" in self.types[name]
        if self.target.name.startswith("pow"):
            if (
                item
                or name != "exponent"
                or number in _SPECIAL_POWERS
                or not self._is_float(number)
            ):
                takes_values = False
            else:
                scalars.compute(
                    "special", "{1} in {0}", operator.contains, (_SPECIAL_POWERS, number)
                )
        self.fits &= takes_values and math.isfinite(number)
        if self.fits and id(number) in scalars.tracked and "number" in self.types[name]:
            self.fits = _guard_range(self.session, number, self.dtypes)
        if self.fits and id(number) in scalars.tracked and type(number) is int:
            self.fits = _guard_range(self.session, number, {torch.int64})
        if not self.fits:
            return number
        self.items += item is not None
        self.values.append(item or scalars.operand(number))
        return self.values[-1]

    def _is_float(self, number: Any) -> bool:
        return type(number) is float and self.target.args[0].tensor.dtype.is_floating_point


def _bind_where(
    session: Session,
    call: Op,
    parts: list[Op],
    targets: list[Op],
    given: Any,
    named: Any,
    items: Any,
) -> list[Op] | None:
    """Torch first makes a tensor of each number, in an order that only their values tell."""
    numbers = {repr(number): (number, None) for number, _ in given}
    if len(targets) != len(numbers) or len(given) != len(numbers) or any(named.values()) or items:
        return None
    new = {}
    for target in targets:
        leaf = numbers.get(repr(target.args[0]))
        if not leaf or not (bound := _Binding(session, target, []).apply([leaf], {}, True)):
            return None
        new[target] = bound
    return [new.get(part, part) for part in parts]


def _bind_assigned(
    session: Session, call: Op, parts: list[Op], numbers: list[Any], items: Any
) -> list[Op] | None:
    """`x[index] = number` makes a tensor of the number."""
    number = call.args[2]
    made = [p for p in parts if p.target is prims.constant and not p.result.tensor.ndim]
    if (
        items
        or not any(n is number for n in numbers)
        or len(made) != 1
        or type(call.args[1]) is bool
    ):
        return None
    kind = made[0].result.tensor
    if kind.dtype not in (torch.float32, torch.float64, torch.int64):
        return None
    if not _guard_range(session, number, {kind.dtype}):
        return None
    for other in numbers:
        if other is not number or sum(n is number for n in numbers) > 1:
            session.scalars.pin(other)
    options = {"dtype": kind.dtype, "device": kind.device}
    operand = session.scalars.operand(number)
    new = made[0].replace(target=aten.scalar_tensor.default, args=(operand,), kwargs=options)
    return [new if part is made[0] else part for part in parts]
