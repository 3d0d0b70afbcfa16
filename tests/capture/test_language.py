"""Python's statements and expressions mean the same in rewritten code."""

import abc
import contextlib
import functools
import itertools
import typing

import pytest
import torch

import thunder_magic as thunder
from scenarios import outcome
from support import agree


def comprehensions(x, n):
    squares = {i: x**i for i in range(n) if i != 1}
    pairs = [(i, j) for i in squares for j in {0, n}]
    return sum(squares[i] * j for i, j in pairs), {k for k, _ in pairs}, {**squares, "n": n}


def generators(x, n):
    def inner():
        received = yield x
        yield received * 2
        return n

    def outer():
        size = yield from inner()
        yield x + size

    running = outer()
    return next(running), running.send(x.sin()), list(running), next(running, None)


def context_managers(x, n):
    log = []

    @contextlib.contextmanager
    def scaled(factor):
        log.append("in")
        try:
            yield x * factor
        finally:
            log.append("out")

    with scaled(n) as y, contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
        y = y + stack.enter_context(scaled(2))
        {}["absent"]
    return y, log


def exceptions(x, n):
    try:
        try:
            raise ValueError("inner", n)
        except ValueError as error:
            x = x + error.args[1]
            raise KeyError(str(error)) from error
        finally:
            x = x * 2
    except KeyError as error:
        return x, error.args, type(error.__cause__).__name__


def decorators(x, n):
    def twice(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(fn(*args, **kwargs), **kwargs)

        return wrapper

    @twice
    @twice
    def step(y, *, by=1):
        return y * 0.5 + by + n

    return step(x, by=2), (lambda: x + 1)(), step.__name__


def unpacking(x, n):
    first, *middle, last = [*x, *(x * n)]
    options = {"dim": 0, **{"keepdim": True}}
    (a, b), c = (first, last), middle[1:3]
    return torch.stack([a, b, *c]).sum(**options), x.view(*(1, -1)), +a, -b, ~(a > b)


def conditions(x, n):
    y = (n > 2 and x) if n else None
    assert y is not False or n <= 2, "never"
    while n and not n % 5 == 0:
        n += 1
    return 0 < n <= 5, n in (5, 10), [] or n, x if (m := n * 2) > 3 else -x, m, None is not y


def slices(x, n):
    y, items = x.clone(), list(range(6))
    y[1:] += x[:-1] * n
    y[..., None][0] = 7
    items[1:3] = [n]
    del items[::2]
    return y, items, "abcdef"[1:n], x.shape[:1] + (2,), [1] * 2 + [n]  # noqa: RUF005


def matching(x, n):
    results = []
    for subject in ([x, n], {"scale": n}, "text", n):
        match subject:
            case [tensor, int(count)]:
                results.append(tensor * count)
            case {"scale": scale}:
                results.append(x + scale)
            case str() | 0:
                results.append(x)
            case _:
                results.append(-x)
    return results


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self, x): ...

    @classmethod
    def make(cls, *args):
        return cls(*args)

    @staticmethod
    def unit():
        return 1


class Square(Shape):
    def __init__(self, side):
        self.side = side

    def area(self, x):
        return x * self.side**2

    @functools.cached_property
    def diagonal(self):
        return self.side * 2**0.5


class Cube(Square):
    def __init__(self, side):
        super().__init__(side)

    def area(self, x):
        return 6 * super().area(x) + super(Square, self).unit() + self.diagonal


def classes(x, n):
    cube = typing.cast(typing.Optional[tuple[Shape, ...]], Cube.make(n))  # noqa: UP045
    tests = isinstance(cube, Shape), isinstance([], typing.Sequence), isinstance(n, int | None)
    return cube.area(x), tests, issubclass(type(cube), (int, Square)), sorted(vars(cube))


def iterators(x, n):
    rows = zip(
        itertools.count(n), itertools.chain.from_iterable([[x], (x * 2, x * 3)]), strict=False
    )
    terms = [row * i for i, row in itertools.islice(rows, 3)]
    running = list(itertools.accumulate(reversed(terms)))
    return (
        running,
        any(t.ndim == 2 for t in terms),
        min(n, 2.5),
        dict(enumerate("ab", n)),
        divmod(n, 2),
    )


def strings(x, n):
    name = f"{n!r:>{4}}|{x.dtype}|{tuple(x.shape)}|{n / 3:.2f}"
    return x + len(name), name.upper().split("|"), "-".join(map(str, [n, 1])), f"{n}" == "3"


def recursion(x, n):
    return x if n == 0 else recursion(x, n - 1).sin() + n


@pytest.mark.parametrize(
    "fn",
    [
        *(comprehensions, generators, context_managers, exceptions, decorators, unpacking),
        *(conditions, slices, matching, classes, iterators, strings, recursion),
    ],
)
def test_compiles_whole(fn):
    jitted = agree(fn, lambda: (torch.randn(4), 3))
    for n in (2, 2, 4, 4):
        x = torch.randn(4)
        assert repr(outcome(jitted, x.round(), n)) == repr(outcome(fn, x.round(), n))


def test_function_with_no_source():
    namespace = {"torch": torch}
    exec("def f(x):\n    return [torch.sin(x) + i for i in range(2)]", namespace)
    agree(namespace["f"], lambda: torch.randn(3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + None,
        lambda x: None < 1,
        lambda x: x.absent,
        lambda x: None.absent,
        lambda x: object().absent,
        lambda x: absent,  # noqa: F821
        lambda x: x.ndim[0],
        lambda x: len(3),
        lambda x: [a for a, b in (1, 2)],
        lambda x: x.ndim(),
        lambda x: bool(x),
        lambda x: [x][2],
        lambda x: {}["key"],
        lambda x: Shape(),
        lambda x: Square(),
        lambda x: object(1),
        lambda x: x.sum(5),
        lambda x: x.view("a"),
        lambda x: int("a"),
        lambda x: [1] + 2,
        lambda x: len(x, x),
        lambda x: max([]),
        lambda x: {[x]: 1},
        lambda x: -"a",
    ],
)
def test_errors_are_pythons_own(fn):
    x = torch.randn(3)
    expected = outcome(fn, x)
    assert isinstance(expected[0], str)
    assert outcome(thunder.jit(fn), x) == expected
