"""Loss functions, with their derivatives."""

from typing import Any

import torch

from thunder_compiler.decompositions.indexing import in_range
from thunder_compiler.decompositions.logic import clamped
from thunder_compiler.decompositions.table import Call, expect, rule
from thunder_compiler.ir.builder import Term

_NONE, _MEAN = 0, 1  # values of `reduction`; any other sums


def _reduced(b: Call, loss: Term, reduction: int) -> Term:
    if reduction == _NONE:
        return loss
    loss, axes = b.rounded(loss), range(loss.ndim)
    return loss.mean(axes) if reduction == _MEAN else loss.sum(axes)


def _spread(b: Call, grad: Term, x: Term, reduction: int) -> Term:
    """The gradient of each element's loss."""
    return b.widened(grad) / x.numel if reduction == _MEAN else b.widened(grad)


def _error(b: Call, x: Term, target: Term) -> Term:
    return b.widened(x) - b.widened(target)


def _fixed(width: Any) -> float:
    expect(not isinstance(width, Term), "eager checks the sign of its width")
    return width


@rule("mse_loss")
def mse(b: Call, x: Term, target: Term, reduction: int) -> Term:
    error = b.rounded(_error(b, x, target))
    return _reduced(b, error * error, reduction)


@rule("mse_loss_backward")
def mse_backward(b: Call, grad: Term, x: Term, target: Term, reduction: int) -> Term:
    return _error(b, x, target) * (2 * _spread(b, grad, x, reduction))


@rule("smooth_l1_loss")
def smooth_l1(b: Call, x: Term, target: Term, reduction: int, beta: float) -> Term:
    size = _error(b, x, target).abs()
    loss = (size < _fixed(beta)).where(0.5 * size * size / beta, size - 0.5 * beta)
    return _reduced(b, loss, reduction)


@rule("smooth_l1_loss_backward")
def smooth_l1_backward(
    b: Call, grad: Term, x: Term, target: Term, reduction: int, beta: float
) -> Term:
    expect(_fixed(beta) > 0, "eager's slope at zero depends on the layout")
    return clamped(_error(b, x, target) / beta, -1, 1) * _spread(b, grad, x, reduction)


@rule("huber_loss")
def huber(b: Call, x: Term, target: Term, reduction: int, delta: float) -> Term:
    size = _error(b, x, target).abs()
    loss = (size < _fixed(delta)).where(0.5 * size * size, delta * (size - 0.5 * delta))
    return _reduced(b, loss, reduction)


@rule("huber_loss_backward")
def huber_backward(
    b: Call, grad: Term, x: Term, target: Term, reduction: int, delta: float
) -> Term:
    return clamped(_error(b, x, target), -_fixed(delta), delta) * _spread(b, grad, x, reduction)


@rule("binary_cross_entropy")
def binary_cross_entropy(
    b: Call, x: Term, target: Term, weight: Term | None, reduction: int
) -> Term:
    expect(x.shape == target.shape, "its operands differ in shape")
    x, target = b.widened(x), b.widened(target)
    b.require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))
    loss = (target - 1) * (-x).log1p().maximum(-100) - target * x.log().maximum(-100)
    return _reduced(b, loss if weight is None else loss * b.widened(weight), reduction)


@rule("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    b: Call, grad: Term, x: Term, target: Term, weight: Term | None, reduction: int
) -> Term:
    expect(x.shape == target.shape, "its operands differ in shape")
    x = b.widened(x)
    slope = (x - b.widened(target)) / ((1 - x) * x).maximum(1e-12)
    slope = slope if weight is None else slope * b.widened(weight)
    return slope * _spread(b, grad, x, reduction)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    b: Call, x: Term, target: Term, weight: Term | None, positive: Term | None, reduction: int
) -> Term:
    expect(x.dtype == target.dtype, "its operands differ in dtype")
    x, target = b.widened(x), b.widened(target)
    log = b.rounded(x.minimum(0) - (-x.abs()).exp().log1p())
    if positive is not None:
        log = b.rounded(log * b.rounded(b.rounded(b.rounded(b.widened(positive) - 1) * target) + 1))
    loss = b.rounded(b.rounded(1 - target) * x) - log
    return _reduced(b, loss if weight is None else b.rounded(loss) * b.widened(weight), reduction)


def _classes(x: Term, target: Term, weight: Term | None, ignored: int) -> tuple[Any, ...]:
    """The class axis, and along it each sample's class, whether it counts, and its weight."""
    axis = min(x.ndim - 1, 1)
    target = target.reshape(x.resized(axis, 1)).cast(torch.int64)
    counts = target.ne(ignored)
    target = in_range(counts.where(target, 0), x.shape[axis])
    if weight is not None:
        weight = weight.gather(0, target.along(0, 1)).reshape(target.shape).widened()
    return axis, target, counts, weight


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll(
    b: Call, x: Term, target: Term, weight: Term | None, reduction: int, ignored: int
) -> tuple[Term, Term]:
    axis, target, counts, weight = _classes(x, target, weight, ignored)
    loss = -x.gather(axis, target).widened()
    loss = counts.where(loss if weight is None else b.rounded(loss * weight), 0)
    if reduction == _NONE and x.ndim > 1:
        return loss, b.widened(0)
    axes = range(x.ndim)
    total = (counts.cast(loss.dtype) if weight is None else counts.where(weight, 0)).sum(axes)
    return loss.sum(axes) / total if reduction == _MEAN else loss.sum(axes), total


@rule("nll_loss_backward", "nll_loss2d_backward")
def nll_backward(
    b: Call,
    grad: Term,
    x: Term,
    target: Term,
    weight: Term | None,
    reduction: int,
    ignored: int,
    total: Term,
) -> Term:
    axis, target, counts, weight = _classes(x, target, weight, ignored)
    grad = -b.widened(grad.reshape(target.shape if grad.numel > 1 else ()))
    grad = b.rounded(grad / b.widened(total)) if reduction == _MEAN else grad
    grad = counts.where(grad if weight is None else grad * weight, 0)
    return b.iota(x.shape[axis], axis, x.ndim).eq(target).where(grad, 0)
