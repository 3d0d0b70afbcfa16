"""Operators that users define with torch.library. Each runs as it is, between fused kernels."""

import pytest
import torch

import thunder_magic as thunder
from scenarios import scenario
from support import agree, assert_same

runs = []


@torch.library.custom_op("tests::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    runs.append("scale")
    if factor < 0:
        raise ValueError("the factor is negative")
    return torch.from_numpy(x.detach().numpy() * factor)


scale.register_autograd(
    lambda ctx, grad: (scale(grad, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)
scale.register_vmap(lambda info, axes, x, factor: (scale(x, factor), axes[0]))


@torch.library.custom_op("tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


@torch.library.custom_op("tests::positives", mutates_args=())
def positives(xs: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return xs[0][xs[0] > 0], xs[1] + 1


@torch.library.custom_op("tests::note", mutates_args=())
def note(x: torch.Tensor, text: str) -> None:
    runs.append(text)


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


library = torch.library.Library("tests", "FRAGMENT")
library.define("by_hand(Tensor x) -> Tensor")
library.impl("by_hand", lambda x: x.sin() * 2, "CPU")
by_hand = torch.ops.tests.by_hand.default
library.define("composite(Tensor x) -> Tensor")
library.impl("composite", lambda x: x.sin() * len(runs), "CompositeImplicitAutograd")


def matrix():
    return torch.randn(3, 4)


def test_an_operator_is_one_claim_between_fusions():
    jitted = agree(lambda x: scale(x.sin() + 1, 2.0).cos() * 3, matrix)
    claims = {claim.op: claim for claim in thunder.claims(jitted)}
    assert claims["scale"].executor == "torch"
    assert None is not claims["sin"].fusion != claims["cos"].fusion is not None


def mutating(x):
    y = x * 2
    accumulate(y, x)
    accumulate(x[1], y[0])
    return y + x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.ops.tests.scale(x, 3.0) + 1,
        lambda x: by_hand(x) + 1,
        lambda x: positives([x.abs() + 1, x]),
        lambda x: noisy(x) - noisy(x) * torch.rand(4),
        mutating,
    ],
)
def test_an_operator_agrees(fn):
    agree(fn, matrix)


def test_a_shape_that_the_data_decides():
    def fn(x):
        kept, _ = positives([x, x])
        return kept.sum() / len(kept)

    jitted = thunder.jit(fn)
    for row in ([1.0, 2, -1], [3.0, -2, -1], [-1.0, 4, 5], [-1.0, -4, 5]):
        assert_same(jitted(torch.tensor(row)), fn(torch.tensor(row)))
    assert thunder.cache_hits(jitted) == 2


def test_effects_happen_once_and_in_order():
    def fn(x):
        note(x, "first")
        scale(x, 2.0), scale(x, 2.0)
        note(x, "last")
        return x + 1

    jitted = thunder.jit(fn)
    runs.clear()
    for _ in range(3):
        jitted(matrix())
    assert runs == ["first", "scale", "scale", "last"] * 3
    assert thunder.cache_hits(jitted) == 2


def test_its_gradient_is_used():
    def fn(x):
        return scale(x.sin(), 2.0).cos()

    jitted = thunder.jit(fn)
    for _ in range(3):
        x = matrix().requires_grad_()
        assert_same(*[torch.autograd.grad(run(x).square().sum(), x) for run in (jitted, fn)])
    assert thunder.cache_hits(jitted) == 2


def test_its_error_is_raised():
    jitted = thunder.jit(lambda x, factor: scale(x, factor) + 1)
    for _ in range(2):
        jitted(matrix(), 1.0)
    assert thunder.cache_hits(jitted) == 1
    with pytest.raises(ValueError, match="the factor is negative"):
        jitted(matrix(), -1.0)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_python_of_a_composite_runs_on_each_call(requires_grad):
    def fn(x):
        return torch.ops.tests.composite(x) + 1

    jitted = thunder.jit(fn)
    for _ in range(3):
        runs.append("more")
        x = matrix().requires_grad_(requires_grad)
        assert_same(jitted(x), fn(x))
    assert thunder.cache_hits(jitted) == (0 if requires_grad else 2), thunder.explain(jitted)


def test_under_vmap():
    fn = torch.vmap(lambda row: scale(row, 2.0) + 1)
    jitted = thunder.jit(fn)
    for _ in range(2):
        assert_same(jitted(x := matrix()), fn(x))
    assert "for torch.func is not observed" in thunder.explain(jitted)


@torch.library.custom_op("tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


square.register_autograd(
    lambda ctx, grad: grad * 2 * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0].detach()),
)


@scenario()
def test_what_an_operator_saves_detached_has_no_second_derivative(jit):
    fn = jit(lambda x: square(x).sin())
    for _ in range(3):
        x = torch.randn(3, requires_grad=True)
        (slope,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        yield torch.autograd.grad(slope.sum(), x)
