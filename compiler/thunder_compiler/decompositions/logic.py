"""Comparisons, bit operations, and choices between values."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from thunder_compiler.decompositions.table import Call, expect, pointwise, rule
from thunder_compiler.ir.builder import Operand, Term, converted, promoted

Binary = Callable[[Term, Operand], Term]


def _comparison(compare: Binary) -> Callable[..., Term]:
    def apply(b: Call, x: Term, y: Operand) -> Term:
        dtype = promoted(x, y)
        y = y.widened(dtype) if isinstance(y, Term) else converted(y, dtype)
        return compare(x.widened(dtype), y)

    return apply


def _bitwise(combine: Binary) -> Callable[..., Term]:
    return lambda b, x, y: combine(b.tensor(x, b.out.dtype), b.tensor(y, b.out.dtype))


def _logical(combine: Binary) -> Callable[..., Term]:
    return lambda b, x, y: combine(x.cast(torch.bool), y.cast(torch.bool))


rule("eq")(_comparison(Term.eq))
rule("ne")(_comparison(Term.ne))
rule("lt")(_comparison(operator.lt))
rule("le")(_comparison(operator.le))
rule("gt")(_comparison(operator.gt))
rule("ge")(_comparison(operator.ge))
rule("bitwise_and")(_bitwise(operator.and_))
rule("bitwise_or")(_bitwise(operator.or_))
rule("bitwise_xor")(_bitwise(operator.xor))
rule("bitwise_not")(lambda b, x: ~x)
rule("logical_and")(_logical(operator.and_))
rule("logical_or")(_logical(operator.or_))
rule("logical_xor")(_logical(operator.xor))
rule("logical_not")(lambda b, x: ~x.cast(torch.bool))


def _float_test(test: Callable[[Term], Term]) -> Callable[..., Term]:
    return lambda b, x: (
        test(x.widened()) if x.dtype.is_floating_point else b.tensor(False, torch.bool)
    )


rule("isnan")(_float_test(Term.isnan))
rule("isinf")(_float_test(lambda x: x.abs().eq(math.inf)))
rule("isposinf")(_float_test(lambda x: x.eq(math.inf)))
rule("isneginf")(_float_test(lambda x: x.eq(-math.inf)))


@rule("signbit")
def signbit(b: Call, x: Term) -> Term:
    return x.widened().signbit() if x.dtype.is_floating_point else x.widened() < 0


@rule("where.self")
def where(b: Call, condition: Term, x: Operand, y: Operand) -> Term:
    return condition.cast(torch.bool).where(b.tensor(x, b.out.dtype), b.tensor(y, b.out.dtype))


@rule("masked_fill")
def masked_fill(b: Call, x: Term, mask: Term, value: Operand) -> Term:
    return where(b, mask, b.checked(value), x)


pointwise("maximum")(Term.maximum)
pointwise("minimum")(Term.minimum)
pointwise("fmax")(lambda x, y: ((x >= y) | y.isnan()).where(x, y))
pointwise("fmin")(lambda x, y: ((x <= y) | y.isnan()).where(x, y))


def clamped(x: Term, low: Any, high: Any) -> Term:
    """Clamps `x`. A NaN anywhere wins. With fixed bounds, `x` wins a tie between the two zeros."""
    if low is not None:
        x = x.maximum(low) if isinstance(low, Term) or low != low else (x < low).where(low, x)
    if high is not None:
        x = x.minimum(high) if isinstance(high, Term) or high != high else (x > high).where(high, x)
    return x


@rule("clamp", "hardtanh")
def clamp(b: Call, x: Term, low: Operand | None, high: Operand | None) -> Term:
    def bound(y: Operand | None) -> Operand | None:
        if isinstance(y, Term):
            return b.widened(b.checked(y))
        if y is not None and not b.out.dtype.is_floating_point and b.out.dtype != torch.bool:
            limits = torch.iinfo(b.out.dtype)
            expect(limits.min <= y <= limits.max, "a bound is outside the dtype")
        return None if y is None else converted(y, b.out.dtype)

    return clamped(b.widened(x), bound(low), bound(high))


rule("clamp_min")(lambda b, x, low: clamp(b, x, low, None))
rule("clamp_max")(lambda b, x, high: clamp(b, x, None, high))


@rule("nan_to_num")
def nan_to_num(b: Call, x: Term, nan: Any, positive: Any, negative: Any) -> Term:
    if not x.dtype.is_floating_point:
        return x
    wide, limit = x.widened(), torch.finfo(x.dtype).max
    for found, given, default in (
        (wide.isnan(), nan, 0.0),
        (wide.eq(math.inf), positive, limit),
        (wide.eq(-math.inf), negative, -limit),
    ):
        x = found.where(b.tensor(default if given is None else given, x.dtype), x)
    return x


@pointwise("heaviside")
def heaviside(x: Term, at_zero: Term) -> Term:
    return x.eq(0).where(at_zero, (x > 0).cast(x.dtype))
