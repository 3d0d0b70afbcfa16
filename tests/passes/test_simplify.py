"""Dead code, common subexpressions, constant folding and freeing."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import thunder_magic as thunder
from support import agree, stage
from thunder_compiler.ir import prims
from thunder_compiler.passes import constants

pytestmark = pytest.mark.parametrize("executor", ["torch", "llvm"])


def vector():
    return torch.randn(6)


def names_after(jitted, name):
    return [op.name for op in stage(jitted, name).ops]


def test_unused_work_is_dropped_but_not_a_draw(executor):
    def fn(x):
        (x.exp() @ x).sin()
        torch.rand(3)
        return x.cos()

    assert names_after(agree(fn, vector, executors=[executor]), "dead code") == ["rand", "cos"]


@pytest.mark.parametrize(
    "unused, error",
    [
        (lambda x, i: x[i], IndexError),
        (lambda x, i: F.embedding(i, x[:, None]), IndexError),
        (lambda x, i: x.gather(0, i), RuntimeError),
        (lambda x, i: 7 // (i - 9), RuntimeError),
        (lambda x, i: torch.linalg.cholesky((5.0 - i)[None]), torch.linalg.LinAlgError),
    ],
)
def test_unused_work_still_raises(executor, unused, error):
    def fn(x, i):
        unused(x, i)
        return x + 1

    jitted = agree(fn, lambda: (vector(), torch.tensor([2])), executors=[executor])
    with pytest.raises(error):
        jitted(vector(), torch.tensor([9]))


def test_repeated_work_is_merged(executor):
    jitted = agree(lambda x: x.sin().exp() + x.sin().exp(), vector, executors=[executor])
    assert names_after(jitted, "common subexpressions") == ["sin", "exp", "add"]


def test_what_only_looks_the_same_is_not_merged(executor):
    def fn(x):
        mask = x > 0
        signs = 1 / (x * 0.0) - 1 / (x * -0.0)
        return signs, (mask + 1).float() + (mask + True), torch.rand(2) - torch.rand(2)

    agree(fn, vector, executors=[executor])


def test_equal_results_have_their_own_memory(executor):
    def fn(x):
        return x.cos()[1:], x.cos()[1:], torch.arange(3) + 1

    jitted = agree(fn, vector, executors=[executor])
    first, second, counted = jitted(torch.zeros(6))
    first.zero_()
    counted.zero_()
    assert second.tolist() == [1] * 5
    assert jitted(vector())[2].tolist() == [1, 2, 3]


def test_masks_and_checks_on_them_are_folded(executor):
    def fn(x):
        positions = torch.arange(6)
        if (positions.diff() != 1).any():
            return x
        return x.masked_fill(positions[:, None] < positions, 0).sum(0)

    ops = stage(agree(fn, vector, executors=[executor]), "constant folding").ops
    assert [op.name for op in ops] == ["constant", "masked_fill", "sum"]


def test_a_constant_is_never_written(executor):
    def fn(x):
        table = torch.arange(60.0) * 2
        table[:6] += x
        return table.index_add_(0, torch.tensor([7]), x[:1]).sum()

    agree(fn, vector, executors=[executor], calls=4)


def test_large_constants_are_not_kept(executor):
    def fn(x):
        return torch.arange(constants.MAX_TENSOR_BYTES).float() * x[0]

    ops = stage(agree(fn, vector, executors=[executor]), "constant folding").ops
    assert prims.constant not in [op.target for op in ops]


def test_a_detached_result_needs_no_gradient(executor):
    def fn(x):
        with torch.no_grad():
            return x.detach()[1:]

    agree(fn, lambda: vector().requires_grad_(), executors=[executor])


alive = []


@torch.library.custom_op("thunder_tests::count_alive", mutates_args=[])
def count_alive(x: torch.Tensor) -> torch.Tensor:
    result = x.new_full(x.shape, sum(ref() is not None for ref in alive))
    alive.append(weakref.ref(result))
    return result


def test_a_value_is_freed_after_its_last_use(executor):
    def fn(x):
        a = count_alive(x)
        b = count_alive(a)
        c = count_alive(b)
        return count_alive(c)

    jitted = thunder.jit(fn, executors=[executor])
    assert [jitted(vector())[0].item() for _ in range(2)] == [3, 1]
