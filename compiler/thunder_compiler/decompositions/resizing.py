"""Enlarging and shrinking images, by interpolation or in whole blocks."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_compiler.decompositions.table import Call, expect, rule
from thunder_compiler.ir import Shape
from thunder_compiler.ir.builder import Term

Sizes = Sequence[int]
_MOST_TERMS = 16  # each is a copy of the code
_UNTILED = "its windows do not tile the image"


def _blocks(small: Shape, large: Shape) -> list[int]:
    """Splits each axis of the large shape in two: one like the small shape's, and a factor."""
    pairs = list(zip(small, large, strict=True))
    expect(all(m % n == 0 for n, m in pairs), "one size is no multiple of the other")
    return [size for n, m in pairs for size in (n, m // n)]


def _enlarged(x: Term, shape: Shape) -> Term:
    return x.reshape([size for n in x.shape for size in (n, 1)]).expand(_blocks(x.shape, shape))


def _block_sums(x: Term, shape: Shape) -> Term:
    x = x.reshape(_blocks(shape, x.shape)).widened()
    axes = range(1, x.ndim, 2)
    if x.count(axes) > _MOST_TERMS:
        return x.sum(axes)
    for axis in axes:
        x = functools.reduce(operator.add, (x.slice(axis, i, i + 1) for i in range(x.shape[axis])))
    return x


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(b: Call, x: Term, _: Sizes) -> Term:
    return _block_sums(x, b.out.shape) / (x.numel // b.out.numel)


@rule("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(b: Call, grad: Term, x: Term) -> Term:
    return _enlarged(grad.widened() / (x.numel / grad.numel), x.shape)


def _tiles(x: Term, pooled: Term, width: Sizes, stride: Sizes, padding: Sizes) -> bool:
    covered = (pooled.shape[-2] * width[0], pooled.shape[-1] * width[-1])
    return list(stride or width) == list(width) and not any(padding) and covered == x.shape[-2:]


@rule("avg_pool2d_backward")
def average_pool_backward(b: Call, grad: Term, x: Term, *arguments: Any) -> Term:
    width, stride, padding, _, _, divisor = arguments
    expect(_tiles(x, grad, width, stride, padding) and divisor is None, _UNTILED)
    return adaptive_average_pool_backward(b, grad, x)


def _check_factors(small: Shape, large: Shape, scales: Sequence[Any]) -> None:
    """Declines factors for which eager's float product would pick another source element."""
    for n, m, scale in zip(small[2:], large[2:], scales, strict=True):
        expect(not isinstance(scale, Term) and scale in (None, m / n), "its scale is uneven")
        ratio = torch.tensor(n / m, dtype=torch.float32, device="cpu")
        sources = (torch.arange(m, device="cpu") * ratio).long().tolist()
        expect(sources == [i * n // m for i in range(m)], "its scale is uneven")


def _ranks(name: str) -> Callable[..., Any]:
    return rule(*(f"{name.format(rank)}.default" for rank in (1, 2, 3)))


@_ranks("upsample_nearest{}d")
def upsample_nearest(b: Call, x: Term, _: Sizes, *scales: Any) -> Term:
    _check_factors(x.shape, b.out.shape, scales)
    return _enlarged(x, b.out.shape)


@_ranks("upsample_nearest{}d_backward")
def upsample_nearest_backward(b: Call, grad: Term, _: Sizes, shape: Sizes, *scales: Any) -> Term:
    _check_factors(b.out.shape, grad.shape, scales)
    return _block_sums(grad, b.out.shape)


@rule("max_pool2d_with_indices_backward")
def max_pool_backward(b: Call, grad: Term, x: Term, *arguments: Any) -> Term:
    width, stride, padding, dilation, _, index = arguments
    expect(_tiles(x, grad, width, stride, padding) and max(dilation) == 1, _UNTILED)
    rows, columns = x.shape[-2:]
    position = b.iota(rows * columns).reshape(_blocks(grad.shape[-2:], (rows, columns)))
    return position.eq(_enlarged(index, x.shape)).where(_enlarged(grad, x.shape), 0)


def _interpolated(b: Call, x: Term, axis: int, corners: bool, scale: Any) -> Term:
    """Interpolates linearly along one axis, with the source positions in eager's own arithmetic."""
    old, new = x.shape[axis], b.out.shape[axis]
    if old == new:
        return x
    ratio = (old - 1) / max(new - 1, 1) if corners else 1 / scale if scale else old / new
    ratio = b.full((), ratio, x.dtype).cast(torch.float64)
    position = b.iota(new, axis, x.ndim).cast(torch.float64)  # eager's multiply-add rounds once
    position = position * ratio if corners else ((position + 0.5) * ratio - 0.5).maximum(0)
    position = position.cast(x.dtype)
    below = position.floor().minimum(old - 1)
    share, index = (position - below).minimum(1), below.cast(torch.int64)
    return x.gather(axis, index) * (1 - share) + x.gather(axis, index + 1) * share


@rule("upsample_linear1d.default", "upsample_bilinear2d.default")
def upsample_linear(b: Call, x: Term, _: Sizes, corners: bool, *scales: Any) -> Term:
    expect(x.dtype in (torch.float32, torch.float64), "eager rounds its weights")
    is_faster = b.on_cpu and x.type.is_contiguous and b.out.numel > x.numel
    expect(is_faster, "torch's kernel is as fast for this size or layout")
    x = x.widened()
    for axis, scale in reversed(list(enumerate(scales, 2))):
        x = _interpolated(b, x, axis, corners, scale)
    return x
