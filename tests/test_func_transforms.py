"""torch.func, inside and around jitted functions."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.func import (
    functional_call,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    vjp,
    vmap,
)

import thunder_magic as thunder
from support import agree, assert_same


def energy(x):
    return (x.sin() * x).sum()


def pulled_back(x):
    y, backward = vjp(torch.tanh, x)
    return backward(y * 2)[0] + backward(x)[0]


INSIDE = {
    "vmap": lambda x: vmap(energy)(x) * 2,
    "axes": lambda x: vmap(torch.dot, in_dims=(1, None))(x, x[:, 0]).exp(),
    "nested vmap": lambda x: vmap(vmap(energy), out_dims=1)(x),
    "chunks": lambda x: vmap(energy, chunk_size=2)(x),
    "trees": lambda x: vmap(lambda d: {"y": [d["a"] * d["b"][0]]})({"a": x, "b": (x + 1,)})["y"][0],
    "closure": lambda x: vmap(lambda row: (x @ row).softmax(0))(x),
    "in place": lambda x: vmap(lambda row: (row * 2).add_(1).relu_()[1:])(x),
    "random": lambda x: vmap(lambda row: F.dropout(row, 0.5) + 1, randomness="different")(x),
    "grad": lambda x: grad(energy)(x) * 2,
    "value": lambda x: sum(grad_and_value(energy)(x)),
    "aux": lambda x: sum(grad(lambda a, b: (energy(a * b), b.cos()), 1, has_aux=True)(x, x + 1)),
    "second derivative": lambda x: grad(lambda x: grad(energy)(x).square().sum())(x),
    "vmap of grad": lambda x: vmap(grad(energy))(x),
    "vjp": pulled_back,
    "jvp": lambda x: sum(jvp(energy, (x,), (x.cos(),))),
    "jacrev": lambda x: jacrev(torch.sin)(x) * 2,
    "jacfwd": lambda x: jacfwd(torch.sin)(x) * 2,
    "hessian": lambda x: hessian(energy)(x) * 2,
}


@pytest.mark.parametrize("fn", INSIDE.values(), ids=INSIDE)
def test_a_transform_inside_is_compiled(fn):
    fn(torch.randn(3, 4))  # torch.func loads some of its rules on first use
    jitted = agree(fn, lambda: torch.randn(3, 4))
    assert any(claim.fusion for claim in thunder.claims(jitted))


@pytest.mark.parametrize("name", ["vmap", "closure", "grad", "vmap of grad"])
@pytest.mark.parametrize("order", [1, 2])
def test_autograd_goes_through_a_transform_inside(name, order):
    fn = INSIDE[name]
    jitted = thunder.jit(fn)
    for _ in range(3):
        x, found = torch.randn(3, 4, requires_grad=True), []
        for run in (jitted, fn):
            y = run(x)
            for left in reversed(range(order)):
                (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=left > 0)
            found.append(y)
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert thunder.cache_hits(jitted) == 2, thunder.explain(jitted)


def test_gradients_for_each_sample():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 3))

    def loss(weights, x, target):
        return F.cross_entropy(functional_call(model, weights, (x[None],)), target[None])

    def inputs():
        weights = {name: torch.randn_like(p) for name, p in model.named_parameters()}
        return weights, torch.randn(5, 4), torch.randint(3, (5,))

    before = list(model.parameters())
    agree(vmap(grad(loss), in_dims=(None, 0, 0)), inputs)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


def test_what_the_transformed_function_reads_and_writes_is_followed():
    settings, log = {"scale": 2.0}, []

    def inner(row):
        log.append(settings["scale"])
        return energy(row * settings["scale"])

    def fn(x, axis):
        return vmap(grad(inner), in_dims=axis)(x)

    jitted, x = thunder.jit(fn), torch.randn(3, 4)
    for settings["scale"], axis in [(2.0, 0), (3.0, 0), (3.0, 1)] * 2:
        log.clear()
        assert_same(jitted(x, axis), fn(x, axis))
        assert log == [settings["scale"]] * 2
    assert thunder.cache_hits(jitted) == 3, thunder.explain(jitted)


def test_a_branch_under_grad_follows_the_data():
    fn = grad(lambda x: energy(x) if x.sum() > 0 else x.exp().sum())
    jitted = thunder.jit(fn)
    for sign in (1, -1, 1, -1):
        x = sign * torch.rand(4)
        assert_same(jitted(x), fn(x))
    assert thunder.cache_hits(jitted) == 2


class Doubled(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad * 3)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


torch.export.register_dataclass(Pair)

EAGER = {
    "Function": lambda x: vmap(grad(lambda row: Doubled.apply(row).sum()))(x),
    "Function of a constant": lambda x: vmap(lambda row: row + Doubled.apply(x))(x),
    "registered class": lambda x: vmap(lambda pair: pair.first * pair.second)(Pair(x, x + 1)),
    "text": lambda x: vmap(lambda row: row * len(repr(row)))(x),
}


@pytest.mark.parametrize("fn", EAGER.values(), ids=EAGER)
def test_what_cannot_be_followed_inside_runs_eagerly(fn):
    jitted = thunder.jit(fn)
    for _ in range(2):
        x = torch.randn(3, 4)
        assert_same(jitted(x), fn(x))
    assert thunder.cache_hits(jitted) == 0
    assert "the capture failed" not in thunder.explain(jitted)


def test_a_backward_function_that_leaves_the_call():
    jitted = thunder.jit(lambda x: vjp(torch.sin, x))
    for _ in range(3):
        x = torch.randn(4)
        y, backward = jitted(x)
        assert_same((y, backward(x)), (x.sin(), (x * x.cos(),)))
    assert "a tensor of a torch.func transform" in thunder.explain(jitted)


def test_errors_are_eagers():
    jitted = thunder.jit(lambda x, y: vmap(torch.add)(x, y))
    for _ in range(2):
        jitted(torch.ones(3), torch.ones(3))
    assert thunder.cache_hits(jitted) == 1
    with pytest.raises(ValueError, match="same size in the mapped dimension"):
        jitted(torch.ones(3), torch.ones(4))


@pytest.mark.parametrize("transform", [vmap, grad, jacrev, hessian, lambda f: vmap(grad(f))])
def test_a_transform_around_runs_eagerly(transform):
    jitted, x = thunder.jit(energy), torch.randn(3, 4)
    for warm in (x, x, x[0], x[0]):  # neither trace may serve the transform
        jitted(warm)
    assert_same(transform(jitted)(x), transform(energy)(x))
    assert thunder.cache_hits(jitted) == 2
    assert "under a torch.func transform" in thunder.explain(jitted)


def test_jitting_the_outside_too_compiles_both():
    agree(vmap(grad(thunder.jit(energy))), lambda: torch.randn(3, 4))
