"""A CUDA graph of the user's own around a jitted function."""

import contextlib
import copy
import gc

import pytest
import torch
from torch.testing import assert_close

import thunder_magic as thunder
from gpu import backends
from gpu.graphs import (
    Block,
    fused,
    grads,
    mlp,
    randn,
    twins,
    watching,
)
from thunder_compiler.executors.gpu import reference

pytestmark = backends.needs("nvfuser", "triton")


@contextlib.contextmanager
def warming_up():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


@pytest.fixture
def regions_on_torch(monkeypatch):
    """The fused regions for which torch has stood in while a graph was captured."""
    names, run = [], reference.run

    def noting(region, *args, **options):
        if torch.cuda.is_current_stream_capturing():
            names.append(region.name)
        return run(region, *args, **options)

    monkeypatch.setattr(reference, "run", noting)
    return names


@pytest.mark.parametrize(("cuda_graphs", "dropout"), [(False, 0.0), (True, 0.25)])
def test_the_users_graph_of_forward_and_backward(cuda_graphs, dropout, regions_on_torch):
    jitted, model = twins(lambda: Block(16, dropout).cuda(), lambda m: fused(m, cuda_graphs))
    x, graph = randn(2, 8, 16), torch.cuda.CUDAGraph()
    with warming_up():
        for _ in range(3):
            jitted(x).square().mean().backward()
    jitted.zero_grad()
    with torch.cuda.graph(graph):
        y = jitted(x)
        y.square().mean().backward()
    for seed in range(2):
        x.normal_()
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        model.zero_grad()
        expected = model(x)
        expected.square().mean().backward()
        assert_close((y, grads(jitted)), (expected, grads(model)))
    assert thunder.cache_hits(jitted) == 3 and not regions_on_torch
    assert any(claim.fusion for claim in thunder.claims(jitted))


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_make_graphed_callables(cuda_graphs, regions_on_torch):
    jitted, model = twins(lambda: Block(16, 0.0).cuda(), lambda m: fused(m, cuda_graphs))
    graphed = torch.cuda.make_graphed_callables(jitted, (randn(2, 8, 16),))
    assert thunder.cache_hits(jitted) == 3 and not regions_on_torch
    for _ in range(5):
        x = randn(2, 8, 16)
        with watching() as seen:
            found = graphed(x)
            found.square().mean().backward()
        expected = model(x)
        expected.square().mean().backward()
        assert_close((found, grads(graphed)), (expected, grads(model)))
        assert seen.replays == 2
        graphed.zero_grad()
        model.zero_grad()


@pytest.mark.parametrize("calls", [0, 1])
def test_the_users_graph_of_a_function_that_is_not_compiled_yet(calls):
    def function(x):
        return (x + torch.arange(8, device="cuda").cos()).sin()

    jitted, x, graph = fused(function, False), randn(8), torch.cuda.CUDAGraph()
    for _ in range(calls):
        jitted(x)
    with torch.cuda.graph(graph):
        found = jitted(x)
    assert "a CUDA graph was being captured" in str(thunder.explain(jitted))
    for _ in range(3):
        assert_close(jitted(x), function(x))
    x.normal_()
    graph.replay()
    assert_close(found, function(x))
    assert thunder.cache_hits(jitted) == 2 + calls


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("capturable", [False, True])
def test_the_users_graph_of_a_whole_step(capturable):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    start, x, jitted, results = mlp(), randn(4, 8), fused(step, False), []
    refusal = pytest.raises(RuntimeError, match="capturable is False")
    for each in (step, jitted):
        model, graph = copy.deepcopy(start), torch.cuda.CUDAGraph()
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-3, capturable=capturable)
        with warming_up():
            for _ in range(3):
                each(model, optimizer, x)
        with contextlib.nullcontext() if capturable else refusal, torch.cuda.graph(graph):
            each(model, optimizer, x)
        for _ in range(2 * capturable):
            graph.replay()
        results.append(list(model.parameters()))
    assert_close(*results)
    assert thunder.cache_hits(jitted) == 1 + capturable


def test_the_users_graph_outlives_the_function():
    def function(x):
        return x @ torch.arange(64.0, device="cuda").view(8, 8).cos()

    jitted, x, graph = fused(function, False), randn(8, 8), torch.cuda.CUDAGraph()
    with warming_up():
        for _ in range(2):
            jitted(x)
    with torch.cuda.graph(graph):
        found = jitted(x)
    assert "constant" in [op.name for op in thunder.last_traces(jitted)[-1].ops]
    del jitted
    gc.collect()
    torch.cuda.empty_cache()
    graph.replay()
    assert_close(found, function(x))
