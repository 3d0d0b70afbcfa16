"""The tables of autograd nodes name nodes that this release of torch makes."""

import pytest
import torch

from thunder_compiler.torch_private import autograd


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: x.chunk(2), True),
        (lambda x: x.split([1, 3]), True),
        (lambda x: x.unbind(), True),
        (lambda x: x.unsafe_split(2), True),
        (lambda x: torch.split_copy(x, 2), True),
        (lambda x: torch._foreach_exp([x, x]), True),
        (torch.linalg.svd, False),
    ],
)
def test_nodes_that_take_a_missing_gradient_as_zeros(call, expected):
    node = call(torch.eye(4, requires_grad=True))[0].grad_fn
    assert autograd.takes_missing_as_zeros(node) is expected


@pytest.mark.parametrize("name", ["SplitInTwo", "ForeachRow"])
def test_a_users_function_is_not_judged_by_its_name(name):
    members = {"forward": staticmethod(lambda ctx, x: (x + 1, x + 2))}
    function = type(name, (torch.autograd.Function,), members)
    first, _ = function.apply(torch.ones(2, requires_grad=True))
    assert not autograd.takes_missing_as_zeros(first.grad_fn)


def test_nodes_of_a_written_view():
    base = torch.ones(3, requires_grad=True).clone()
    view = base[1:].mul_(2)
    assert {base.grad_fn.name(), view.grad_fn.name()} == autograd.WRITTEN_VIEW_NODES


def test_nodes_that_depend_on_the_dispatch_mode():
    x, tau = torch.eye(2, requires_grad=True), torch.ones(2)
    made = (torch.ormqr(x, tau, x), torch.linalg.householder_product(x, tau))
    assert {y.grad_fn.name() for y in made} == autograd.MODE_DEPENDENT_NODES
