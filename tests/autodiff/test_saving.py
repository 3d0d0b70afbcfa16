"""What a compiled forward keeps for its backward, and for how long."""

import gc
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from autodiff.tensors import leaf
from scenarios import scenario
from support import stage
from thunder_magic import cache_hits, jit

ROW = 64 * 64 * 4  # the bytes of one activation


def saved_storages(fn, *args):
    """Weak references to the memory that a call saves beside its arguments, and its result."""
    found = {}

    def pack(tensor):
        found[id(tensor.untyped_storage())] = weakref.ref(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = fn(*args)
    given = {id(x.untyped_storage()) for x in args}
    return [ref for key, ref in found.items() if key not in given], result


def saved_bytes(fn, *args):
    fn(*args)
    storages, _ = saved_storages(fn, *args)
    return sum(ref().nbytes() for ref in storages)


def noted_bytes(fn):
    trace = stage(fn, "save or recompute")
    return [int(n.replace(",", "")) for n in re.findall(r"([\d,]+) bytes", trace.notes[0])]


def test_a_pointwise_chain_saves_one_tensor_and_says_so():
    def f(x, w):
        return (x @ w).sin().cos().tanh() @ w

    fn, x, w = jit(f), leaf(64, 64), leaf(64, 64)
    assert [saved_bytes(fn, x, w), saved_bytes(f, x, w)] == [ROW, 3 * ROW] == noted_bytes(fn)


def test_a_dropout_mask_is_saved_as_bytes():
    assert saved_bytes(jit(lambda x: F.dropout(x, 0.1) + 1), leaf(64, 64)) == ROW // 4


def test_torch_alone_saves_what_eager_saves():
    def f(x):
        return x.sin().cos().sin()

    fn = jit(f, executors=["torch"])
    assert saved_bytes(fn, leaf(64, 64)) == saved_bytes(f, leaf(64, 64))
    assert cache_hits(fn) == 1


@pytest.mark.parametrize("ending", ["backward", "retained", "dropped"])
def test_saved_values_are_freed_with_the_graph(ending):
    fn, x = jit(lambda x: (x @ x).sin().sum()), leaf(8, 8)
    fn(x)
    gc.disable()
    try:
        h = x * 2
        storages, loss = saved_storages(fn, h)
        storages.append(weakref.ref(h.untyped_storage()))
        del h
        if ending == "dropped":
            del loss
        else:
            loss.backward(retain_graph=ending == "retained")
        assert [ref() is not None for ref in storages] == [ending == "retained"] * 2
    finally:
        gc.enable()
    assert cache_hits(fn) == 1


def block(x, w):
    return x + ((x @ w).tanh() @ w).tanh() @ w


def stack(x, w):
    for _ in range(3):
        x = checkpoint(block, x, w, use_reentrant=False)
    return x


@pytest.mark.parametrize("executors", [None, ["torch"]], ids=["default", "torch"])
def test_a_checkpoint_saves_only_what_enters_it(executors):
    fn = jit(stack, executors=executors)
    assert saved_bytes(fn, leaf(64, 64), leaf(64, 64)) == 2 * ROW
    assert cache_hits(fn) == 1


def test_a_checkpoint_is_honoured_inside_a_whole_step():
    fn = jit(lambda x, w: torch.autograd.grad(stack(x, w).sum(), w))
    fn(leaf(64, 64), leaf(64, 64))
    assert noted_bytes(fn)[0] // ROW == 2


def noisy(x, w):
    return F.dropout(block(x, w), 0.3).sin()


@pytest.mark.parametrize("executors", [None, ["torch"]], ids=["default", "torch"])
def test_a_checkpoint_draws_its_masks_again(executors):
    def f(x):
        return checkpoint(lambda x: F.dropout(x.sin(), 0.3).cos(), x, use_reentrant=False)

    def run(jit):
        later = jit(f, executors=executors)
        inside = jit(lambda x: torch.autograd.grad(f(x).sum(), x), executors=executors)
        for _ in range(3):
            y = later(x := leaf(256, 64))
            yield y, torch.rand(1), torch.autograd.grad(y.sum(), x), inside(x), torch.rand(1)

    def only_the_state_is_saved(made):
        assert [noted_bytes(fn)[0] // torch.get_rng_state().numel() for fn in made] == [1, 1]

    scenario(after=only_the_state_is_saved)(run)()


PLACES = {
    "inside": lambda jit: jit(lambda x, w: checkpoint(noisy, x, w, use_reentrant=False) * 2),
    "nested": lambda jit: jit(lambda x, w: checkpoint(stack, x, w, use_reentrant=False)),
    "around": lambda jit: around(jit(noisy), use_reentrant=False),
    "around, reentrant": lambda jit: around(jit(noisy), use_reentrant=True),
}


def around(fn, **options):
    return lambda x, w: checkpoint(fn, checkpoint(fn, x, w, **options), w, **options)


@pytest.mark.parametrize("place", PLACES)
def test_checkpoints_give_the_gradients_of_eager(place):
    def run(jit):
        fn = PLACES[place](jit)
        for _ in range(3):
            x, w = leaf(4, 4), leaf(4, 4)
            first, second = fn(x, w / 4), fn(x * 2, w / 4)
            first.sum().backward()
            third = fn(x * 3, w / 4)
            (second + third).sum().backward()
            yield x.grad, w.grad, torch.rand(1)

    scenario(rtol=1e-4, atol=1e-4)(run)()


@scenario(rtol=1e-4, atol=1e-4)
def test_a_checkpoint_in_a_step_around_a_jitted_function(jit):
    inner = jit(noisy)
    for _ in range(2):
        inner(leaf(4, 4), leaf(4, 4))

    def f(x, w):
        return checkpoint(inner, x, w, use_reentrant=False).sum()

    later, inside = jit(f), jit(lambda x, w: f(x, w).backward())
    for _ in range(3):
        x, w = leaf(4, 4), leaf(4, 4)
        yield later(x, w).backward(), x.grad, w.grad
        x.grad = w.grad = None
        yield inside(x, w), x.grad, w.grad, torch.rand(1)


@scenario()
def test_the_result_of_a_checkpoint_may_be_overwritten(jit):
    fn = jit(lambda x: checkpoint(torch.exp, x, use_reentrant=False))
    for _ in range(3):
        yield torch.autograd.grad(fn(x := leaf(5)).mul_(2).sum(), x)


@scenario(falls_back="side effects")
def test_a_checkpoint_repeats_its_side_effects(jit):
    norm = nn.BatchNorm1d(3)
    fn = jit(lambda x: checkpoint(norm, x, use_reentrant=False))
    for _ in range(3):
        fn(leaf(5, 3)).sin().sum().backward()
        yield list(norm.buffers())


@scenario()
def test_saved_tensors_go_through_the_hooks_of_the_caller(jit):
    fn = jit(noisy)
    for _ in range(3):
        x, w = leaf(4, 4), leaf(4, 4)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().contiguous().numpy(), torch.from_numpy
        ):
            y = fn(x, w)
        y.sum().backward()
        yield x.grad, w.grad
