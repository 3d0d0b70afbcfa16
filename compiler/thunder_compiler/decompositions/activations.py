"""Activation functions and dropout, with their derivatives."""

import math
from typing import Any

import torch

from thunder_compiler.decompositions.logic import clamped
from thunder_compiler.decompositions.table import Call, axis_of, expect, pointwise, rule
from thunder_compiler.ir.builder import Operand, Term

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@pointwise("relu")
def relu(x: Term) -> Term:
    return clamped(x, 0, None)


@rule("threshold")
def threshold(b: Call, x: Term, limit: Operand, value: Operand) -> Term:
    x = b.widened(x)
    return (x <= b.precise(b.checked(limit))).where(b.widened(b.checked(value)), x)


@pointwise("threshold_backward")
def threshold_backward(grad: Term, x: Term, limit: Operand) -> Term:
    return (x <= limit).where(0, grad)


@pointwise("hardtanh_backward")
def hardtanh_backward(grad: Term, x: Term, low: Operand, high: Operand) -> Term:
    return ((x > low) & (x < high)).where(grad, 0)


@pointwise("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Term, slope: Operand) -> Term:
    return (x > 0).where(x, x * slope)


@pointwise("leaky_relu_backward")
def leaky_relu_backward(grad: Term, x: Term, slope: Operand, is_result: bool) -> Term:
    expect(not (is_result and isinstance(slope, Term)), "eager raises if the slope is negative")
    return (x > 0).where(grad, grad * slope)


@pointwise("_prelu_kernel_backward")
def prelu_backward(grad: Term, x: Term, slope: Term) -> tuple[Term, Term]:
    positive = x > 0
    return positive.where(grad, grad * slope), positive.where(0, x * grad)


@pointwise("sigmoid")
def sigmoid(x: Term) -> Term:
    return 1 / (1 + (-x).exp())


@rule("sigmoid_backward")
def sigmoid_backward(b: Call, grad: Term, y: Term) -> Term:
    step, y = b.stepwise(torch.float16), b.widened(y)
    return step(b.widened(grad) * step(1 - y)) * y


@pointwise("tanh_backward")
def tanh_backward(grad: Term, y: Term) -> Term:
    return grad * (-y).fma(y, 1)


@pointwise("silu")
def silu(x: Term) -> Term:
    return x / (1 + (-x).exp())


@pointwise("silu_backward")
def silu_backward(grad: Term, x: Term) -> Term:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Term, approximate: str) -> Term:
    """Returns the factor that goes from -1 to 1."""
    if approximate == "tanh":
        return (_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))).tanh()
    return (x * math.sqrt(0.5)).erf()


@pointwise("gelu")
def gelu(x: Term, approximate: str) -> Term:
    return x * 0.5 * (1 + _gelu_gate(x, approximate))


@pointwise("gelu_backward")
def gelu_backward(grad: Term, x: Term, approximate: str) -> Term:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = 0.5 * x * (1 - gate * gate) * (_GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        slope = x * ((x * x * -0.5).exp() * (_GELU_SCALE / 2))
    return grad * (0.5 * (1 + gate) + slope)


def _scaled(x: Term, factor: Operand) -> Term:
    return x if factor == 1 else x * factor


@pointwise("elu")
def elu(x: Term, alpha: Operand, scale: Operand, input_scale: Operand) -> Term:
    negative = _scaled(_scaled(x, input_scale).expm1(), alpha * scale)
    return (x < 0).where(negative, _scaled(x, scale))


@pointwise("celu")
def celu(x: Term, alpha: Operand) -> Term:
    expect(not isinstance(alpha, Term), "eager raises if alpha is zero")
    return elu(x, alpha, 1, 1 / alpha)


@pointwise("elu_backward")
def elu_backward(
    grad: Term, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, x: Term
) -> Term:
    expect(not (is_result and isinstance(alpha, Term)), "eager raises if alpha is negative")
    if is_result:
        slope = x + alpha * scale
    else:
        slope = _scaled(_scaled(x, input_scale).exp(), alpha * scale)
    return (x > 0).where(_scaled(grad, scale), _scaled(grad, input_scale) * slope)


@pointwise("softplus")
def softplus(x: Term, beta: Operand, limit: Operand) -> Term:
    z = _scaled(x, beta)
    soft = z.exp().log1p()
    return (z > limit).where(x, soft if beta == 1 else soft / beta)


@pointwise("softplus_backward")
def softplus_backward(grad: Term, x: Term, beta: Operand, limit: Operand) -> Term:
    z = _scaled(x, beta)
    power = z.exp()
    return (z > limit).where(grad, grad * power / (power + 1))


@pointwise("mish")
def mish(x: Term) -> Term:
    return x * x.exp().log1p().tanh()


@pointwise("mish_backward")
def mish_backward(grad: Term, x: Term) -> Term:
    gate = x.exp().log1p().tanh()
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


pointwise("hardsigmoid")(lambda x: clamped(x + 3, 0, 6) / 6)
pointwise("hardswish")(lambda x: x * clamped(x + 3, 0, 6) / 6)


@pointwise("hardsigmoid_backward")
def hardsigmoid_backward(grad: Term, x: Term) -> Term:
    return (x.abs() < 3).where(grad * (1 / 6), 0)


@pointwise("hardswish_backward")
def hardswish_backward(grad: Term, x: Term) -> Term:
    return (x <= -3).where(0, (x >= 3).where(grad, grad * (x / 3 + 0.5)))


@rule("hardshrink")
def hardshrink(b: Call, x: Term, limit: Operand) -> Term:
    return (b.widened(x).abs() <= b.widened(b.checked(limit))).where(0, x)


@rule("hardshrink_backward", "softshrink_backward")
def shrink_backward(b: Call, grad: Term, x: Term, limit: Operand) -> Term:
    return (b.widened(x).abs() > b.widened(limit)).where(grad, 0)


@pointwise("softshrink")
def softshrink(x: Term, limit: Operand) -> Term:
    expect(not isinstance(limit, Term), "eager raises if the limit is negative")
    return (x.abs() <= limit).where(0, (x > 0).where(x - limit, x + limit))


@pointwise("log_sigmoid_forward")
def log_sigmoid(x: Term) -> tuple[Term, Term]:
    power = (-x.abs()).exp()
    return x.minimum(0) - power.log1p(), power


@rule("log_sigmoid_backward", takes_empty=True)
def log_sigmoid_backward(b: Call, grad: Term, x: Term, _: Any) -> Term:
    grad, x = grad.widened(), x.widened()
    power = b.stepwise()((-x.abs()).exp())  # the CPU reads it from the forward's buffer
    share = power / (1 + power)
    return grad * (x < 0).where(1 - share, share)


def _halves(x: Term, axis: int) -> tuple[Term, Term]:
    half = x.shape[axis] // 2
    return x.slice(axis, 0, half).widened(), x.slice(axis, half, 2 * half).widened()


@rule("glu")
def glu(b: Call, x: Term, dim: int) -> Term:
    value, gate = _halves(x, axis_of(x, dim))
    return value * sigmoid(gate)


@rule("glu_backward")
def glu_backward(b: Call, grad: Term, x: Term, dim: int) -> Term:
    axis, grad = axis_of(x, dim), grad.widened()
    value, gate = _halves(x, axis)
    gate = b.rounded(sigmoid(gate))
    return b.cat([gate * grad, (1 - gate) * gate * value * grad], axis)


@rule("native_dropout_backward")
def dropout_backward(b: Call, grad: Term, mask: Term, scale: Operand) -> Term:
    expect(mask.dtype is torch.bool, "the mask is not bool")
    return b.widened(grad) * b.widened(mask) * b.precise(scale)
