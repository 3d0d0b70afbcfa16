"""A user's own pass."""

import pytest
import torch

import thunder_magic as thunder
from autodiff.tensors import leaf
from scenarios import scenario
from thunder_compiler.ir import Op


def energy(x):
    return (x**2).sum()


def square_by_multiplying(trace):
    def rewrite(op):
        if op.name == "pow" and op.args[1] == 2:
            return Op(torch.ops.aten.mul.Tensor, (op.args[0],) * 2, {}, op.result, op.origin)
        return op

    return trace.with_ops(map(rewrite, trace.ops))


def shows_the_pass(made):
    stages = {trace.stage: trace for trace in thunder.last_traces(made[0])}
    assert stages["square_by_multiplying"].ops[0].name == "mul"


@scenario(after=shows_the_pass)
def test_a_transform_of_a_call_that_needs_gradients(jit):
    fn = jit(energy, transforms=[square_by_multiplying])
    for _ in range(3):
        x = leaf(5)
        yield (y := fn(x)), torch.autograd.grad(y, x)


def drop_first(trace):
    return trace.with_ops(trace.ops[1:])


def forget_to_return(trace):
    trace.with_ops(trace.ops)


def drop_results(trace):
    return trace.replace(result=())


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("transform", "problem"),
    [
        (drop_first, "is read where it is not defined"),
        (forget_to_return, "returned a NoneType"),
        (drop_results, "types of the trace's results"),
    ],
)
def test_a_broken_transform_is_named_and_costs_no_call(transform, problem, needs_gradient):
    fn, x = thunder.jit(energy, transforms=[transform]), torch.ones(3, requires_grad=needs_gradient)
    fn(x)
    with pytest.warns(thunder.ThunderWarning, match=f"'{transform.__name__}'.*{problem}"):
        assert fn(x) == 3
