"""Roots, exponentials, logarithms, and trigonometric functions and their kin."""

import math
from typing import Any

import torch

from thunder_compiler.decompositions.logic import clamped
from thunder_compiler.decompositions.table import Call, expect, pointwise, rule
from thunder_compiler.ir.builder import Operand, Term

pointwise("sqrt")(Term.sqrt)
pointwise("rsqrt")(Term.rsqrt)
pointwise("exp")(Term.exp)
pointwise("log")(Term.log)
pointwise("log1p")(Term.log1p)
pointwise("sin")(Term.sin)
pointwise("cos")(Term.cos)
pointwise("tanh")(Term.tanh)
pointwise("erf")(Term.erf)
pointwise("tan")(lambda x: x.sin() / x.cos())
pointwise("deg2rad")(lambda x: x * (math.pi / 180))
pointwise("rad2deg")(lambda x: x * (180 / math.pi))


def _doubled(x: Term) -> Term:
    """Casts to float64, for formulas that need spare digits, as to get `log2(8)` exactly right."""
    expect(x.dtype is torch.float32, "it needs more digits than float64 has")
    return x.cast(torch.float64)


pointwise("log2")(lambda x: (_doubled(x).log() * (1 / math.log(2))).cast(x.dtype))
pointwise("log10")(lambda x: (_doubled(x).log() * (1 / math.log(10))).cast(x.dtype))


@pointwise("hypot")
def hypot(x: Term, y: Term) -> Term:
    u, v = _doubled(x), _doubled(y)
    infinite = x.abs().eq(math.inf) | y.abs().eq(math.inf)
    return infinite.where(math.inf, (u * u + v * v).sqrt().cast(x.dtype))


# Chebyshev fits of (atan(t) / t - 1) / t**2 in t**2, for |t| <= tan(pi / 8). Highest power first.
_ATAN_SERIES = {
    torch.float32: (-0.064519282, 0.10743731, -0.14263956, 0.1999954, -0.33333332),
    torch.float64: (
        *(-0.01917688711906226, 0.03923165829558719, -0.0508544973794026, 0.0585814891280221),
        *(-0.06664511447381948, 0.07692183190826087, -0.09090904578123903, 0.11111111015256361),
        *(-0.14285714284666542, 0.1999999999999552, -0.3333333333333333),
    ),
}


def _angle(slope: Term, is_steep: Term) -> Term:
    """Computes `atan(slope)` for a slope from 0 to 1, or `atan(1 / slope)` where it is steep."""
    is_far = slope > math.tan(math.pi / 8)
    t = is_far.where((slope - 1) / (slope + 1), slope)
    square, (first, *rest) = t * t, _ATAN_SERIES[t.dtype]
    series = t.builder.tensor(first, t.dtype)
    for coefficient in rest:
        series = square.fma(series, coefficient)
    angle = (t * square).fma(series, t)
    angle = is_far.where(angle + math.pi / 4, angle)
    return is_steep.where(math.pi / 2 - angle, angle)


@pointwise("atan")
def atan(x: Term) -> Term:
    size = x.abs()
    is_steep = size > 1
    return _angle(is_steep.where(1 / size, size), is_steep).copysign(x)


@pointwise("atan2")
def atan2(y: Term, x: Term) -> Term:
    rise, run = y.abs(), x.abs()
    is_steep = rise > run
    slope = is_steep.where(run, rise) / is_steep.where(rise, run)
    slope = rise.eq(run).where((rise > 0).cast(y.dtype), slope)  # also 0 / 0 and inf / inf
    angle = _angle(slope, is_steep)
    return x.signbit().where(math.pi - angle, angle).copysign(y)


pointwise("asin")(lambda x: atan2(x, ((1 - x) * (1 + x)).sqrt()))
pointwise("acos")(lambda x: atan2(((1 - x) * (1 + x)).sqrt(), x))


@pointwise("atanh")
def atanh(x: Term) -> Term:
    size = x.abs()
    return (0.5 * (2 * size / (1 - size)).log1p()).copysign(x)


@pointwise("asinh")
def asinh(x: Term) -> Term:
    size = x.abs()
    huge, square = size > 2.0**28, size * size
    log = huge.where(size - 1, size + square / (1 + (1 + square).sqrt())).log1p()
    return huge.where(log + math.log(2), log).copysign(x)


@pointwise("acosh")
def acosh(x: Term) -> Term:
    huge, excess = x > 2.0**28, x - 1
    log = huge.where(excess, excess + excess.sqrt() * (x + 1).sqrt()).log1p()
    return huge.where(log + math.log(2), log)


@pointwise("logaddexp")
def logaddexp(x: Term, y: Term) -> Term:
    same_infinity = x.eq(y) & x.abs().eq(math.inf)
    return same_infinity.where(x, x.maximum(y) + (-(x - y).abs()).exp().log1p())


def _times_log(b: Call, x: Operand, y: Term, log: Term) -> Term:
    x = b.widened(x)
    return y.isnan().where(math.nan, x.eq(0).where(0, x * b.rounded(log)))


@rule("xlogy")
def xlogy(b: Call, x: Operand, y: Operand) -> Term:
    y = b.widened(y)
    return _times_log(b, x, y, y.log())


@rule("special_xlog1py")
def xlog1py(b: Call, x: Operand, y: Operand) -> Term:
    y = b.widened(y)
    return _times_log(b, x, y, y.log1p())


@rule("special_entr")
def entropy(b: Call, x: Term) -> Term:
    x = b.widened(x)
    return (x < 0).where(-math.inf, x.eq(0).where(0, -x * b.stepwise()(x.log())))


@pointwise("sinc")
def sinc(x: Term) -> Term:
    angle = x * math.pi
    return x.eq(0).where(1, angle.sin() / angle)


@rule("logit")
def logit(b: Call, x: Term, eps: Any) -> Term:
    expect(b.out.dtype.itemsize > 2, "eager's 16-bit rounding depends on the layout")
    x = b.widened(x)
    if eps is not None and not eps < 0:
        expect(eps <= 0.5, "its bounds cross")
        x = clamped(x, b.widened(eps), 1 - b.widened(eps))
    return (x / (1 - x)).log()
