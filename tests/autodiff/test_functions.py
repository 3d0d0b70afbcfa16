"""Custom autograd Functions."""

import numpy
import pytest
import torch
from torch.autograd import Function

from autodiff.tensors import leaf
from scenarios import outcome_by_type, scenario


class Round(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength, ctx.shape = strength, x.shape
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad.reshape(ctx.shape), None


class Exp(Function):
    @staticmethod
    def forward(x, base=2.0):
        return base**x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class Sort(Function):
    @staticmethod
    def forward(ctx, x):
        values, ctx.order = x.sort()
        rank = ctx.order.float()
        ctx.mark_non_differentiable(rank)
        return values, rank, "sorted", x * 2

    @staticmethod
    def backward(ctx, grad, rank, text, doubled):
        return torch.zeros_like(grad).scatter(0, ctx.order, grad) + rank + doubled


class Double(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


USES = {
    "saved input": lambda x, n: Round.apply(x * 4) + x,
    "attributes": lambda x, n: Reverse.apply(x.sin(), n) * x,
    "view as the result": lambda x, n: Reverse.apply(x, n),
    "setup_context": lambda x, n: Exp.apply(x.sin()) * x,
    "several outputs": lambda x, n: (out := Sort.apply(x.sin()))[0] * out[1],
    "in place": lambda x, n: Double.apply(x + 1).sin(),
    "nested": lambda x, n: Round.apply(Exp.apply(x) * Round.apply(x)),
}


@pytest.mark.parametrize("name", USES)
def test_backward_later(name):
    def run(jit):
        fn = jit(USES[name])
        for n in (0.5, 1.5, 2.5, 3.5):
            x = leaf(5)
            y = fn(x, n)
            (grad,) = torch.autograd.grad(y.sin().sum(), x, create_graph=n > 3)
            yield y, grad
        yield torch.autograd.grad(grad.square().sum(), x)

    scenario(misses=1)(run)()


@pytest.mark.parametrize("name", USES)
def test_backward_inside(name):
    def run(jit):
        fn = jit(lambda x, n: torch.autograd.grad(USES[name](x, n).sin().sum(), x))
        for n in (0.5, 1.5, 2.5):
            yield fn(leaf(5), n)

    scenario()(run)()


@scenario()
def test_backward_runs_once_and_sees_the_state_of_its_own_time(jit):
    state = {"scale": 1.0, "calls": 0}

    class Gate(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.set_materialize_grads(False)
            return a + b, a - b

        @staticmethod
        def backward(ctx, grad, unused):
            state["calls"] += 1
            if state["scale"] > 3:
                raise KeyError(unused)
            return grad * state["scale"], grad if state["calls"] % 2 else unused

    fn = jit(lambda a, b: Gate.apply(a.sin(), b.sin())[0])
    for scale in (1.0, 2.0, 3.0, 4.0):
        a, b = leaf(3), leaf(3)
        y = fn(a, b)
        state["scale"] = scale
        yield outcome_by_type(y.sum().backward), a.grad, b.grad, state["calls"]


@scenario()
def test_without_gradients(jit):
    fn = jit(USES["nested"])
    for _ in range(3):
        with torch.no_grad():
            yield fn(leaf(3), 0)
        yield fn(torch.randn(3), 0)


@scenario(falls_back="keeps a function on its ctx")
def test_a_ctx_that_cannot_be_rebuilt(jit):
    class Apply(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.rule = lambda grad: grad * x
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return ctx.rule(grad)

    fn = jit(lambda x: Apply.apply(x))
    for _ in range(3):
        x = leaf(3)
        fn(x).sum().backward()
        yield x.grad


@torch.library.custom_op("thunder_autodiff::scaled_sin", mutates_args=())
def scaled_sin(x: torch.Tensor, scale: float, shift: float = 0.0) -> torch.Tensor:
    return torch.from_numpy(numpy.sin(x.detach().numpy()) * scale + shift)


def _keep_input(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.scale = inputs[1]


scaled_sin.register_autograd(
    lambda ctx, grad: (grad * ctx.saved_tensors[0].cos() * ctx.scale, None, None),
    setup_context=_keep_input,
)


@scenario()
def test_a_library_operator_with_its_own_gradient(jit):
    def f(x):
        return torch.ops.thunder_autodiff.scaled_sin(x * 2, 3.0).exp().sum()

    later, inside = jit(f), jit(lambda x: torch.autograd.grad(f(x), x))
    for twice in (False, False, True):
        x = leaf(4)
        (grad,) = torch.autograd.grad(later(x), x, create_graph=twice)
        yield grad, inside(x)
    yield torch.autograd.grad(grad.sum(), x)


@scenario()
def test_a_library_operator_is_called_by_its_own_name(jit):
    fn = jit(lambda x: scaled_sin(x, 2.0, shift=1.0) * x)
    for _ in range(3):
        x = leaf(4)
        yield torch.autograd.grad(fn(x).sum(), x)


class Product(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b, result := a * b)
        return result

    @staticmethod
    def backward(ctx, grad):
        a, b, _ = ctx.saved_tensors
        return grad * b, grad * a * 3


@scenario()
def test_a_view_that_a_function_returns_refuses_writes(jit):
    fn = jit(lambda x: Reverse.apply(x * 2, 0.5))
    for _ in range(3):
        y = fn(x := leaf(3))
        yield outcome_by_type(y.mul_, 2), torch.autograd.grad(y.sin().sum(), x)


@scenario()
def test_one_tensor_as_two_arguments_has_a_second_derivative(jit):
    fn = jit(lambda x: Product.apply(x, x))
    for _ in range(3):
        (slope,) = torch.autograd.grad(fn(x := leaf(3)).sum(), x, create_graph=True)
        yield slope, torch.autograd.grad(slope.sin().sum(), x)


@scenario()
def test_a_write_into_what_a_function_saved_raises_in_the_backward(jit):
    fn = jit(lambda x: Product.apply(x, x + 1).mul_(2))
    for _ in range(3):
        yield outcome_by_type(fn(leaf(3)).sum().backward)
