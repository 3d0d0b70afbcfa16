"""DTensors, and the tensor parallelism that is built on them."""

import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Model, assert_close, assert_compiled, batch, counted, part, step_of, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import thunder_magic as thunder
from thunder_compiler.runtime.jit import record_of


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def parallel(model, mesh=None):
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, mesh or line(), plan)
    return model


def sequence_parallel(model, **head):
    mesh = line()
    whole = {"input_layouts": Shard(1)}
    for block in model.blocks:
        plan = {
            "norm": SequenceParallel(),
            "gate": ColwiseParallel(**whole),
            "up": ColwiseParallel(**whole),
            "down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh, plan)
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "head": ColwiseParallel(**whole, **head or {"output_layouts": Replicate()}),
    }
    return parallelize_module(model, mesh, plan)


train_together = functools.partial(counted, functools.partial(train, shared=True))


def check_tensor_parallel_trains_like_eager():
    want = train_together(parallel(Model()))
    for model in (thunder.jit(parallel(Model())), parallel(thunder.jit(Model()))):
        assert_close(train_together(model), want)
        assert_compiled(record_of(model), hits=4)
        assert [claim.op for claim in thunder.claims(model)].count("all_reduce") == 6
    assert_close(want[0][0], train(Model(), shared=True)[0])


def check_one_rank_compiled_and_the_other_eager():
    for make in (parallel, sequence_parallel):
        model = thunder.jit(make(Model())) if dist.get_rank() else make(Model())
        assert_close(train_together(model), train_together(make(Model())))
        if dist.get_rank():
            assert_compiled(record_of(model), hits=4)


def check_blocks_that_are_jitted_on_their_own():
    model = sequence_parallel(Model())
    model.blocks = torch.nn.ModuleList(map(thunder.jit, model.blocks))
    assert_close(train_together(model), train_together(sequence_parallel(Model())))
    for block in model.blocks:
        assert_compiled(record_of(block), hits=4)


def check_a_sharded_result_and_loss_parallel():
    def make():
        return sequence_parallel(Model(), output_layouts=Shard(-1), use_local_output=False)

    model = thunder.jit(make())
    with loss_parallel():
        assert_close(train_together(model), train_together(make()))
    assert_compiled(record_of(model), hits=4)


def check_a_whole_step():
    def make():
        model = parallel(Model())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        return model, step_of(model, optimizer)

    (ours, step), (theirs, eager) = make(), make()
    jitted = thunder.jit(step)
    for call in range(6):
        tokens = batch(call, shared=True)
        assert_close(counted(jitted, *tokens), counted(eager, *tokens))
    for got, want in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close((got, got.grad, got._version), (want, want.grad, want._version))
    assert thunder.cache_hits(jitted) >= 3, thunder.explain(jitted)


def check_inference():
    model, eager = thunder.jit(sequence_parallel(Model())), sequence_parallel(Model())
    for mode in (torch.no_grad, torch.inference_mode):
        for call in range(3):
            with mode():
                tokens = batch(call, shared=True)[0]
                assert_close(counted(model, tokens), counted(eager, tokens))
    assert thunder.cache_hits(model) == 4, thunder.explain(model)


def sample(mesh, call, placement, rows=5):
    """Five rows do not divide evenly."""
    torch.manual_seed(call)
    return distribute_tensor(torch.randn(rows, 4), mesh, [placement])


def check_placements_are_guarded():
    def fn(x, w):
        y = (x.sin() * 2) @ w.t()
        return y, y.sum(), y.relu().redistribute(placements=[Shard(1)]), y.full_tensor() + 1

    mesh, jitted = line(), thunder.jit(fn)
    pairs = [(Shard(0), Replicate()), (Shard(1), Shard(1)), (Replicate(), Shard(0))]
    for call, (first, second) in enumerate(pairs * 2):
        inputs = sample(mesh, call, first), sample(mesh, call + 9, second, rows=6)
        assert_close(counted(jitted, *inputs), counted(fn, *inputs))
    assert thunder.cache_hits(jitted) == 3, thunder.explain(jitted)
    assert "the sharding of x" in thunder.explain(jitted)


def check_python_that_looks_at_a_dtensor():
    def fn(x, local, placement):
        mesh = x.device_mesh
        made = DTensor.from_local(local * mesh.get_local_rank(), mesh, [placement])
        if x.placements[0].is_shard() and x.placements != (Replicate(),):
            x = x.redistribute(mesh, [Replicate()])
        return x.to_local().sum() * mesh.size() * x.shape[0], made.full_tensor(), made

    mesh, jitted = line(), thunder.jit(fn)
    for call, placement in enumerate([Shard(0), Shard(1), Partial(), Partial("max")] * 2):
        inputs = sample(mesh, call, Shard(0)), torch.randn(2, 3), placement
        assert_close(jitted(*inputs), fn(*inputs))
    assert thunder.cache_hits(jitted) == 4, thunder.explain(jitted)


def check_one_rank_takes_another_branch_after_a_redistribution():
    def fn(x, local):
        whole = (x * 2).full_tensor()
        y = whole.sin() if local.sum() > 0 else whole.cos()
        return y + x.sum().full_tensor()

    mesh, jitted = line(), thunder.jit(fn)
    for call, sign in enumerate([1, 1, -1, -1, 1]):
        inputs = sample(mesh, call, Shard(0)), torch.ones(2) * (sign if dist.get_rank() else 1)
        assert_close(counted(jitted, *inputs), counted(fn, *inputs))
    assert thunder.cache_hits(jitted) == 4 - dist.get_rank(), thunder.explain(jitted)


def check_the_cache_keeps_no_dtensor_alive():
    mesh, jitted, refs = line(), thunder.jit(lambda x: x.tanh() * 2), []
    for call in range(3):
        x = sample(mesh, call, Shard(0)).requires_grad_()
        y = jitted(x)
        y.to_local().sum().backward()
        refs += [weakref.ref(t) for each in (x, y, x.grad) for t in (each, each._local_tensor)]
    del x, y
    gc.collect()
    assert thunder.cache_hits(jitted) == 2 and all(ref() is None for ref in refs)


def check_what_is_not_compiled_is_still_right():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 3)

    mesh = line()
    for reason, fn in {
        "is given a DTensor": lambda x: Doubled.apply(x).sin(),
        "under a checkpoint": lambda x: checkpoint(lambda x: x.t() @ x, x, use_reentrant=False),
        "Ran eagerly": lambda x: x + distribute_tensor(torch.ones(5, 4), mesh, [Shard(1)]),
    }.items():
        jitted = thunder.jit(fn)
        for call in range(2):
            seen = []
            for run in (jitted, fn):
                x = sample(mesh, call, Shard(0)).requires_grad_()
                y, count = counted(run, x)
                seen.append((y, count, counted(y.full_tensor().sum().backward)[1], x.grad))
            assert_close(*seen)
        text = thunder.explain(jitted)
        assert reason in text and "failed" not in text, text


def check_a_write_into_a_dtensor():
    def fn(x, rate):
        return x.mul_(rate).add_(1)

    mesh, jitted = line(), thunder.jit(fn)
    for call in range(4):
        ours, theirs = sample(mesh, call, Shard(0)), sample(mesh, call, Shard(0))
        assert jitted(ours, call / 7) is ours
        assert_close((ours, ours._version), (fn(theirs, call / 7), theirs._version))
    assert thunder.cache_hits(jitted) >= 2, thunder.explain(jitted)


def check_the_gradient_of_a_result_arrives_in_other_placements():
    def fn(x):
        return x.tanh() * 2

    mesh, jitted = line(), thunder.jit(fn)
    for call in range(4):
        seen = []
        for run in (jitted if dist.get_rank() else fn, fn):
            x = sample(mesh, call, Replicate()).requires_grad_()
            loss = F.linear(run(x), sample(mesh, 9, Shard(0), rows=6)).to_local().square().sum()
            seen.append((counted(loss.backward)[1], x.grad))
        assert_close(*seen)
    assert thunder.cache_hits(jitted) == 2 * dist.get_rank()


def check_autograds_errors():
    mesh, jitted = line(), thunder.jit(lambda x: (x * x).sin().to_local())
    x = sample(mesh, 0, Shard(0)).requires_grad_()
    for _ in range(2):
        jitted(x).sum().backward()
    y = jitted(x)
    with torch.no_grad():
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="without jit where create_graph=True"):
        torch.autograd.grad(jitted(x).sum(), x, create_graph=True)


def check_a_call_that_is_differentiated_twice_stays_eager():
    def fn(x):
        return (x * x).sin()

    mesh, jitted = line(), thunder.jit(fn)
    for call in range(4):
        seen = []
        for run in (jitted, fn):
            x = sample(mesh, call, Shard(0), rows=6).requires_grad_()
            (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
            seen.append((slope, *counted(slope.square().sum().backward), x.grad))
        assert_close(*seen)
    assert "Ran eagerly (3 calls): a backward with create_graph=True" in thunder.explain(jitted)


def check_tensor_parallel_inside_fsdp():
    def make():
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "model"))
        model = parallel(Model(), mesh["model"])
        for block in model.blocks:
            fully_shard(block, mesh=mesh["data"])
        return fully_shard(model, mesh=mesh["data"])

    model = thunder.jit(make())
    assert_close(train(model, shared=True), train(make(), shared=True))
    assert_compiled(part(model, "FSDPBlock.forward"), hits=8)
