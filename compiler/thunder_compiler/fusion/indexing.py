"""Positions in tensors as affine functions of loop variables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from thunder_compiler.ir import TensorType


class Affine(NamedTuple):
    """`constant + sum(factor * variable)`, where each variable runs from 0 up to its size."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()  # (variable, factor), sorted, with no zero factor

    @staticmethod
    def variable(number: int) -> Affine:
        return Affine(0, ((number, 1),))

    def bounds(self, sizes: Mapping[int, int]) -> tuple[int, int]:
        reach = [factor * (sizes[variable] - 1) for variable, factor in self.terms]
        return (
            self.constant + sum(r for r in reach if r < 0),
            self.constant + sum(r for r in reach if r > 0),
        )

    def shifted(self, amount: int) -> Affine:
        return Affine(self.constant + amount, self.terms)

    def substitute(self, variable: int, new: Affine) -> Affine:
        factor = dict(self.terms).get(variable, 0)
        return combine([(self, 1), (Affine.variable(variable), -factor), (new, factor)])


Index = tuple[Affine, ...]  # one for each axis


def combine(parts: Iterable[tuple[Affine, int]], constant: int = 0) -> Affine:
    """Returns a weighted sum."""
    factors: dict[int, int] = {}
    for part, weight in parts:
        constant += part.constant * weight
        for variable, factor in part.terms:
            factors[variable] = factors.get(variable, 0) + factor * weight
    return Affine(constant, tuple(sorted(term for term in factors.items() if term[1])))


def address(tensor: TensorType, index: Index, offset: int = 0) -> Affine:
    return combine(zip(index, tensor.strides, strict=True), offset)


class Split(NamedTuple):
    """Asks to split a variable into `size * high + low`, which makes a position affine."""

    variable: int
    size: int


class Cut(NamedTuple):
    """Asks to cut a loop at `at`, because the two sides read different pieces of a `cat`."""

    variable: int
    at: int


def unravel(tensor: TensorType, where: Affine, sizes: Mapping[int, int]) -> Index | Split | None:
    """Returns the index of the element at an address, or the split that might give one."""
    axes = [axis for axis in tensor.order if tensor.shape[axis] > 1]

    def digits(number: int) -> list[int] | None:
        found, rest = [0] * tensor.ndim, abs(number)
        for axis in axes:
            digit, rest = divmod(rest, tensor.strides[axis])
            found[axis] = digit if number > 0 else -digit
        return None if rest else found

    first = digits(where.constant)
    if first is None:
        return None
    terms: list[list[tuple[int, int]]] = [[] for _ in tensor.shape]
    for variable, factor in where.terms:
        if sizes[variable] == 1:
            continue
        if (step := digits(factor)) is None:
            return None
        for axis in axes:
            if step[axis]:
                terms[axis].append((variable, step[axis]))
    index = tuple(Affine(start, tuple(t)) for start, t in zip(first, terms, strict=True))
    for axis in reversed(axes):
        low, high = index[axis].bounds(sizes)
        length = tensor.shape[axis]
        if low < 0 or high >= length:
            for variable, factor in terms[axis]:
                size = length // abs(factor)
                if length % factor == 0 and 1 < size < sizes[variable]:
                    return None if sizes[variable] % size else Split(variable, size)
            return None
    return index


def cut_at(position: Affine, boundary: int, sizes: Mapping[int, int]) -> Cut | None:
    """Finds the cut that keeps `position` on one side of a boundary that it now crosses."""
    variable, factor = max(position.terms, key=lambda term: abs(term[1]) * (sizes[term[0]] > 1))
    low, high = position.substitute(variable, Affine()).bounds(sizes)
    if factor > 0:
        at = -((low - boundary) // factor)
        clean = high + (at - 1) * factor < boundary
    else:
        at = (high - boundary) // -factor + 1
        clean = low + (at - 1) * factor >= boundary
    return Cut(variable, at) if clean and 0 < at < sizes[variable] else None
