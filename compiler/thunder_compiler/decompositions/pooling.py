"""Pooling and resizing of images, where each result depends on a few neighbouring elements."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunder_compiler.decompositions.movement import padded
from thunder_compiler.decompositions.table import Call, expect, rule
from thunder_compiler.ir import Shape
from thunder_compiler.ir.builder import Term

Sizes = Sequence[int]
_MOST_TAPS = 16  # each is a copy of the code


class _Window(NamedTuple):
    """How a window slides along one axis of `size` elements, to `steps` positions."""

    axis: int
    size: int
    steps: int
    width: int
    stride: int
    padding: int
    dilation: int

    def starts(self, x: Term) -> Term:
        """The index of the first element at each position, which is negative in the padding."""
        return x.builder.iota(self.steps, self.axis, x.ndim) * self.stride - self.padding


def _windows(b: Call, x: Term, *sizes: Sizes) -> list[_Window]:
    """`sizes` are the kernel size, stride, padding and dilation, for the last two axes."""
    width, stride, padding, dilation = sizes
    settings = (width, stride or width, padding, dilation)
    windows = [
        _Window(axis, x.shape[axis], b.out.shape[axis], *(setting[end] for setting in settings))
        for axis, end in ((x.ndim - 2, 0), (x.ndim - 1, -1))
    ]
    expect(math.prod(w.width for w in windows) <= _MOST_TAPS, "its window is large")
    return windows


def _taps(x: Term, windows: Sequence[_Window], outside: float) -> Iterator[tuple[Term, Sizes]]:
    """For each place in the window: the elements there, and how far it is from the first."""
    for w in windows:
        reach = (w.steps - 1) * w.stride + (w.width - 1) * w.dilation + 1
        x = padded(x, w.axis, w.padding, max(reach - w.padding - w.size, 0), outside)
    for place in itertools.product(*(range(0, w.width * w.dilation, w.dilation) for w in windows)):
        tap = x
        for w, start in zip(windows, place, strict=True):
            tap = tap.slice(w.axis, start, start + (w.steps - 1) * w.stride + 1, w.stride)
        yield tap.widened(), place


@rule("max_pool2d_with_indices")
def max_pool(b: Call, x: Term, *arguments: Any) -> tuple[Term, Term]:
    """The last NaN wins, or else the first of the largest."""
    expect(x.dtype.is_floating_point, "it pools integers")
    rows, columns = windows = _windows(b, x, *arguments[:4])
    expect(all(w.dilation == 1 or not w.padding for w in windows), "it dilates into padding")
    taps = _taps(x, windows, -math.inf)
    best, _ = next(taps)
    offset = b.full(b.out.shape, 0, torch.int32)
    for tap, (down, right) in taps:
        wins = (tap > best) | tap.isnan()
        best, offset = wins.where(tap, best), wins.where(down * columns.size + right, offset)
    top, left = rows.starts(x), columns.starts(x)
    index = top * columns.size + left + offset.cast(torch.int64)
    if rows.padding or columns.padding:  # padding must not win a tie at -inf
        index = best.eq(-math.inf).where(top.maximum(0) * columns.size + left.maximum(0), index)
    return best, index


@rule("avg_pool2d")
def average_pool(b: Call, x: Term, *arguments: Any) -> Term:
    expect(x.dtype.is_floating_point, "it pools integers")
    width, stride, padding, _, counts_padding, divisor = arguments
    windows = _windows(b, x, width, stride, padding, [1])
    total = functools.reduce(operator.add, (tap for tap, _ in _taps(x, windows, 0)))
    if divisor is None:
        divisor = 1
        for w in windows:
            margin = w.padding if counts_padding else 0
            last = (w.steps - 1) * w.stride - w.padding + w.width
            if w.padding <= margin and last <= w.size + margin:
                divisor = divisor * w.width
            else:
                start = w.starts(x)
                inside = (start + w.width).minimum(w.size + margin) - start.maximum(-margin)
                divisor = divisor * inside.cast(total.dtype)
    return total / divisor


def _blocks(small: Shape, large: Shape) -> list[int]:
    """The large shape with each axis split in two: one like the small shape's, and a factor."""
    pairs = list(zip(small, large, strict=True))
    expect(all(m % n == 0 for n, m in pairs), "one size is no multiple of the other")
    return [size for n, m in pairs for size in (n, m // n)]


def _enlarged(x: Term, shape: Shape) -> Term:
    return x.reshape([size for n in x.shape for size in (n, 1)]).expand(_blocks(x.shape, shape))


def _block_sums(x: Term, shape: Shape) -> Term:
    x = x.reshape(_blocks(shape, x.shape)).widened()
    axes = range(1, x.ndim, 2)
    if x.count(axes) > _MOST_TAPS:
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


@rule("avg_pool2d_backward")
def average_pool_backward(b: Call, grad: Term, x: Term, *arguments: Any) -> Term:
    width, stride, padding, _, _, divisor = arguments
    covered = (grad.shape[-2] * width[0], grad.shape[-1] * width[-1])
    tiles = list(stride or width) == list(width) and not any(padding) and covered == x.shape[-2:]
    expect(tiles and divisor is None, "its windows do not tile the image")
    return adaptive_average_pool_backward(b, grad, x)


def _check_factors(small: Shape, large: Shape, scales: Sequence[Any]) -> None:
    """Eager finds each source by a float product, which is exact only for some factors."""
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
