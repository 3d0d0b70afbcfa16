"""Products of vectors, and of matrices so thin that a library call would be all overhead."""

import functools
import operator
from typing import Any

from thunder_compiler.decompositions.reductions import vector_norm
from thunder_compiler.decompositions.table import Call, axis_of, expect, rule
from thunder_compiler.ir.builder import Term

_MOST_TERMS = 4


def _unbound(x: Term, axis: int) -> list[Term]:
    return [x.slice(axis, i, i + 1).widened() for i in range(x.shape[axis])]


@rule("dot", "vdot")
def dot(b: Call, x: Term, y: Term) -> Term:
    return (x.widened() * y.widened()).sum([0])


@rule("mm.default", "bmm.default")
def thin_product(b: Call, x: Term, y: Term) -> Term:
    expect(x.shape[-1] <= _MOST_TERMS, "torch's library is faster at matrix products")
    products = map(operator.mul, _unbound(x, x.ndim - 1), _unbound(y, y.ndim - 2))
    return functools.reduce(operator.add, products, b.widened(0))


@rule("prod.dim_int")
def product(b: Call, x: Term, dim: int, *_: Any) -> Term:
    axis = axis_of(x, dim)
    expect(x.ndim > 0 and x.shape[axis] <= 2 * _MOST_TERMS, "no primitive multiplies along an axis")
    return functools.reduce(lambda p, q: b.rounded(p * q), _unbound(x.cast(b.out.dtype), axis))


@rule("linalg_cross")
def cross(b: Call, x: Term, y: Term, dim: int) -> Term:
    axis = axis_of(x, dim)
    u, v = _unbound(x, axis), _unbound(y, axis)
    rows = [(u[i], v[j], u[j], v[i]) for i, j in ((1, 2), (2, 0), (0, 1))]
    return b.cat([b.rounded(p * q) - b.rounded(r * s) for p, q, r, s in rows], axis)


@rule("_cdist_forward")
def distances(b: Call, x: Term, y: Term, order: Any, mode: int | None) -> Term:
    """Eager takes the Euclidean distances of many points from a matrix product instead."""
    by_product = mode == 1 or (not mode and max(x.shape[-2], y.shape[-2]) > 25)
    expect(order != 2 or not by_product, "torch's library is faster at matrix products")
    expect(order in (1, 2), "its order is neither 1 nor 2")
    return vector_norm(b, x.unsqueeze(x.ndim - 1) - y.unsqueeze(y.ndim - 2), order, -1)
