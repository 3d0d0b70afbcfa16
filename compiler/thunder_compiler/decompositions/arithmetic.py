"""Sums, products, quotients and powers."""

from collections.abc import Callable, Iterator

import torch

from thunder_compiler.decompositions.table import Call, expect, pointwise, rule
from thunder_compiler.ir.builder import SIXTEEN_BIT, Inexpressible, Operand, Term

_LONGEST_PRODUCT = 8  # a float power up to this is multiplied out, within 4 ulp


def _summands(b: Call, *operands: Operand) -> Iterator[Term]:
    """Widens a sum's operands. The CPU first rounds numbers to 16 bits, and the GPU does not."""
    return map(b.widened if b.on_cpu else b.precise, operands)


@rule("add")
def add(b: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Term:
    x, y, factor = _summands(b, x, y, b.checked(alpha))
    return x + y if alpha == 1 else y.fma(factor, x)


@rule("sub")
def sub(b: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Term:
    x, y, factor = _summands(b, x, y, b.checked(alpha))
    return x - y if alpha == 1 else y.fma(-factor, x)


@rule("rsub")
def rsub(b: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Term:
    return sub(b, y, x, alpha)


def _factors(b: Call, x: Operand, y: Operand) -> tuple[Term, Term]:
    """Widens a product's operands. On the CPU a single second one is not rounded to 16 bits."""
    if not b.on_cpu:
        return b.precise(x), b.precise(y)
    if b.out.dtype in SIXTEEN_BIT and _is_single(y):
        return b.widened(x), b.tensor(y, torch.float32)
    return b.widened(x), b.widened(y)


def _is_single(x: Operand) -> bool:
    return not isinstance(x, Term) or x.type.extent == 1


@rule("mul")
def mul(b: Call, x: Operand, y: Operand) -> Term:
    x, y = _factors(b, x, y)
    return x * y


def _integer_divisor(b: Call, y: Term) -> Term:
    if not isinstance(y.filling, int) or y.filling == 0:
        expect(b.on_cpu, "a GPU has its own result for an integer division by zero")
        b.require(y.ne(0))
    return y


def _signs_differ(rest: Term, y: Term) -> Term:
    """Marks where C's remainder `rest` of a division by `y` is not Python's."""
    if isinstance(y.filling, int | float) and y.filling > 0:
        return rest < 0
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


@rule("div")
def div(b: Call, x: Operand, y: Operand, mode: str | None = None) -> Term:
    # Between two 16-bit tensors, the CPU rounds every step.
    step = b.rounded if b.on_cpu and not _is_single(y) else lambda term: term
    x, y = _factors(b, x, y)
    if mode is None:
        return x / y
    if x.dtype.is_floating_point:
        return step(x / y).trunc() if mode == "trunc" else _float_floor_div(x, y, step)
    quotient = x.trunc_div(_integer_divisor(b, y))
    if mode == "trunc":
        return quotient
    return _signs_differ(x - quotient * y, y).where(quotient - 1, quotient)


def _float_floor_div(x: Term, y: Term, step: Callable[[Term], Term]) -> Term:
    """Computes Python's `//`, which differs from `floor(x / y)` where that quotient rounds up."""
    rest, ratio = x.fmod(y), x / y
    quotient = step(step(x - rest) / y)
    quotient = _signs_differ(rest, y).where(step(quotient - 1), quotient)
    whole = quotient.floor()
    whole = (quotient - whole > 0.5).where(whole + 1, whole)
    whole = quotient.eq(0).where(x.builder.tensor(0, x.dtype).copysign(ratio), whole)
    return y.eq(0).where(ratio, whole)


@rule("floor_divide")
def floor_divide(b: Call, x: Operand, y: Operand) -> Term:
    return div(b, x, y, "floor")


@rule("fmod")
def fmod(b: Call, x: Operand, y: Operand) -> Term:
    x, y = b.widened(x), b.widened(y)
    return x.fmod(y if x.dtype.is_floating_point else _integer_divisor(b, y))


@rule("remainder")
def remainder(b: Call, x: Operand, y: Operand) -> Term:
    rest, y = fmod(b, x, y), b.widened(y)
    return _signs_differ(rest, y).where(rest + y, rest)


def _multiplied_out(x: Term, exponent: int) -> Term:
    if exponent == 1:
        return x
    half = _multiplied_out(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


@rule("pow")
def power(b: Call, x: Operand, exponent: Operand) -> Term:
    base = b.widened(x)
    if not isinstance(exponent, Term):
        return _fixed_power(b, base, exponent)
    expect(base.dtype.is_floating_point, "an integer is raised to a varying power")
    expect(1 in (base.numel, exponent.numel), "torch's own is nearly as fast for many powers")
    result = base ** b.widened(b.checked(exponent))
    if exponent.is_number:  # eager takes roots for these, which differ at -0.0 and -inf
        wide = exponent.cast(torch.float64)
        result = wide.eq(0.5).where(base.sqrt(), wide.eq(-0.5).where(base.rsqrt(), result))
    return result


def _fixed_power(b: Call, x: Term, exponent: float) -> Term:
    if exponent == 0:
        return b.widened(1)
    if not x.dtype.is_floating_point:
        expect(0 < exponent <= 64, "the power of an integer is too large")
        return _multiplied_out(x, int(exponent))
    if exponent == 3 and (b.out.dtype is torch.bfloat16 or not b.on_cpu):
        return b.rounded(x * x) * x
    if exponent == -2 and (b.out.dtype is torch.bfloat16 or not b.on_cpu):
        return 1 / b.rounded(x * x)
    if exponent in range(1, _LONGEST_PRODUCT + 1):
        return _multiplied_out(x, int(exponent))
    if exponent in (-1, -2):
        return 1 / _multiplied_out(x, -int(exponent))
    if exponent in (0.5, -0.5) and not (b.on_cpu and b.out.dtype is torch.float16):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    return x ** b.widened(exponent)


@rule("addcmul")
def addcmul(b: Call, x: Term, y: Term, z: Term, value: Operand = 1) -> Term:
    y = b.widened(y) if value == 1 else b.precise(b.checked(value)) * b.widened(y)
    return y.fma(b.widened(z), b.widened(x))


@rule("addcdiv")
def addcdiv(b: Call, x: Term, y: Term, z: Term, value: Operand = 1) -> Term:
    y = b.widened(y) if value == 1 else b.precise(value) * b.widened(y)
    return b.widened(x) + y / b.widened(z)


@pointwise("lerp")
def lerp(start: Term, end: Term, weight: Operand) -> Term:
    """Interpolates from the nearer end, so that weights 0 and 1 give the ends exactly."""
    if not isinstance(weight, Term) and abs(weight) < 0.5:
        return (end - start).fma(weight, start)
    weight = start.builder.tensor(weight, start.dtype)
    near = weight.abs() < 0.5
    return (end - start).fma(near.where(weight, weight - 1), near.where(start, end))


pointwise("neg")(Term.__neg__)
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("frac")(lambda x: x - x.trunc())
pointwise("copysign")(Term.copysign)


@pointwise("abs")
def absolute(x: Term) -> Term:
    return x.abs() if x.dtype.is_signed else x


@pointwise("sign", "sgn")
def sign(x: Term) -> Term:
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _rounding(method: Callable[[Term], Term]) -> Callable[[Term], Term]:
    return lambda x: method(x) if x.dtype.is_floating_point else x


pointwise("floor")(_rounding(Term.floor))
pointwise("ceil")(_rounding(Term.ceil))
pointwise("trunc")(_rounding(Term.trunc))
pointwise("round.default")(_rounding(Term.round))


@rule("round.decimals")
def round_decimals(b: Call, x: Term, decimals: int) -> Term:
    expect(x.dtype in (torch.float32, torch.float64), "it rounds in 16 bits")
    expect(abs(decimals) < 30, "it keeps too many decimals")
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


def _shift_factor(b: Call, count: Operand) -> int:
    if isinstance(count, Term):
        raise Inexpressible("the shift varies")
    expect(not b.out.dtype.is_floating_point and b.out.dtype != torch.bool, "it shifts no integer")
    expect(0 <= count < 8 * b.out.dtype.itemsize - 1, "the shift is as wide as the dtype")
    return 1 << int(count)


@rule("bitwise_left_shift", "__lshift__")
def shift_left(b: Call, x: Operand, count: Operand) -> Term:
    return b.widened(x) * _shift_factor(b, count)


@rule("bitwise_right_shift", "__rshift__")
def shift_right(b: Call, x: Operand, count: Operand) -> Term:
    factor = _shift_factor(b, count)
    return (b.widened(x) & -factor).trunc_div(factor)
