"""CUDA graphs: real ones beside a GPU backend, and otherwise a stand-in on the CPU."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import thunder_magic as thunder
from gpu import backends
from thunder_compiler.errors import ThunderWarning
from thunder_compiler.executors import cuda_graphs
from thunder_compiler.executors.gpu import replay

IS_REAL = not {"nvfuser", "triton"}.isdisjoint(backends.NAMES)


class GraphOnCpu:
    """Like a graph, it does nothing when captured, and always uses the same memory."""

    def __init__(self, function, args, device):
        self._run = lambda: function(*args)
        with torch.random.fork_rng():
            self.results = function(
                *(x.new_empty_strided(x.shape, x.stride()).zero_() for x in args)
            )

    def wait(self):
        pass

    def replay(self):
        for result, new in zip(self.results, self._run(), strict=True):
            result.data.copy_(new)


@pytest.fixture
def jit(monkeypatch):
    if not IS_REAL:
        monkeypatch.setattr(cuda_graphs, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(replay, "Graph", GraphOnCpu)
    executors = [name for name in backends.NAMES if name in ("nvfuser", "triton")]
    return lambda function: thunder.jit(function, executors=executors, cuda_graphs=True)


def randn(*shape):
    return torch.randn(*shape, device="cuda" if IS_REAL else "cpu")


def replays(jitted, traces=thunder.last_traces):
    functions = [getattr(op.target, "fn", None) for op in traces(jitted)[-1].ops]
    return [fn.replays for fn in functions if isinstance(fn, replay.Replayed)]


def layers(x, weight):
    return ((x @ weight).tanh() @ weight).sigmoid()


def test_results_stay_valid(jit):
    jitted, weight, xs = jit(layers), randn(8, 8), [randn(4, 8) for _ in range(8)]
    results = [jitted(x, weight) for x in xs]
    torch.testing.assert_close(results, [layers(x, weight) for x in xs])
    assert replays(jitted) == [5]


def test_weights_that_change_or_move_are_seen(jit):
    jitted, x, weights = jit(layers), randn(4, 8), [randn(8, 8) for _ in range(3)]
    for weight in [weights[0]] * 5 + weights * 2:
        weight.data.mul_(0.9)
        torch.testing.assert_close(jitted(x, weight), layers(x, weight))
    assert replays(jitted) == [7]


@pytest.mark.parametrize("moves", [False, True])
def test_each_call_writes_once(jit, moves):
    def function(x, state):
        state[:2].add_(layers(x, state)[:2])
        return state.mul_(0.5) @ state

    jitted, ours = jit(function), randn(8, 8)
    theirs, kept = ours.clone(), []
    for _ in range(7):
        kept.append(ours)
        x, ours = randn(4, 8), ours.clone() if moves else ours
        torch.testing.assert_close((jitted(x, ours), ours), (function(x, theirs), theirs))
    assert moves or ours._version == theirs._version
    assert sum(replays(jitted)) >= 3


def test_views_and_strides_are_eagers(jit):
    def function(x, weight):
        y = layers(x, weight)
        return y, y.t(), x[1:], y.t() * 2

    jitted, weight, xs = jit(function), randn(8, 8), [randn(1, 8).expand(4, 8) for _ in range(6)]
    for x in xs:
        found = jitted(x, weight)
        torch.testing.assert_close(found, function(x, weight), check_stride=True)
        assert found[0].data_ptr() == found[1].data_ptr() and found[2].data_ptr() == x.data_ptr()
    assert replays(jitted) == [3]


def test_numbers_and_branches_are_not_frozen(jit):
    def function(x, weight, scale):
        y = layers(x, weight) * scale
        return layers(y, weight) if y.sum() > 0 else y

    jitted, x, weight = jit(function), randn(4, 8), randn(8, 8)
    for scale in (0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5):
        torch.testing.assert_close(jitted(x, weight, scale), function(x, weight, scale))
    assert len(replays(jitted)) == 2 and all(replays(jitted))
    torch.testing.assert_close(jitted(x, weight, -1.0), function(x, weight, -1.0))


def test_random_numbers_are_eagers(jit):
    def function(x, weight):
        return layers(F.dropout(layers(x, weight)), weight)

    jitted, x, weight, results = jit(function), randn(4, 8), randn(8, 8), []
    for each in (jitted, function):
        torch.manual_seed(0)
        results.append([each(x, weight) for _ in range(6)] + [randn(3)])
    torch.testing.assert_close(*results)
    assert sum(replays(jitted)) >= 3


def test_gradients_of_several_pending_calls(jit):
    jitted, weight, xs = jit(layers), randn(8, 8).requires_grad_(), [randn(4, 8) for _ in range(7)]
    found, expected = (
        torch.autograd.grad(sum(each(x, weight).sum() for x in xs), weight)
        for each in (jitted, layers)
    )
    torch.testing.assert_close(found, expected)
    assert sum(replays(jitted)) and sum(replays(jitted, thunder.last_backward_traces))


def test_a_failed_capture_costs_only_a_warning(jit, monkeypatch):
    real = replay.Graph

    def waiting(function, args, device):
        if not IS_REAL:
            raise RuntimeError("operation not permitted when stream is capturing")
        return real(lambda *xs: [xs[0].sum().item()], args, device)

    monkeypatch.setattr(replay, "Graph", waiting)
    jitted, weight = jit(layers), randn(8, 8)
    with pytest.warns(ThunderWarning, match="without a CUDA graph") as caught:
        for _ in range(6):
            x = randn(4, 8)
            torch.testing.assert_close(jitted(x, weight), layers(x, weight))
    assert sum(w.category is ThunderWarning for w in caught) == 1 and replays(jitted) == [0]


def test_nothing_on_the_cpu_is_captured():
    jitted = thunder.jit(layers, cuda_graphs=True)
    for _ in range(3):
        jitted(torch.randn(4, 8), torch.randn(8, 8))
    assert thunder.cache_hits(jitted) == 2 and replays(jitted) == []


@pytest.mark.parametrize("fails", [False, True])
def test_the_calls_into_torch_cuda(monkeypatch, fails):
    """The mocks have the real signatures."""
    graph = mock.create_autospec(torch.cuda.CUDAGraph, instance=True)
    graph.capture_end.side_effect = [RuntimeError("invalidated") if fails else None, None]
    for name in ("current_stream", "synchronize", "graph_pool_handle", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.stream.return_value = contextlib.nullcontext()
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(replay, "_side_stream", mock.Mock())
    monkeypatch.setattr(replay, "cuda", mock.create_autospec(replay.cuda))
    with pytest.raises(RuntimeError, match="invalidated") if fails else contextlib.nullcontext():
        made = replay.Graph(lambda x: (x,), ["input"], torch.device("cpu"))
        assert made.results == ("input",)
    assert [call[0] for call in graph.method_calls] == ["capture_begin", "capture_end"] * (
        1 + fails
    )
    assert replay.cuda.stop_allocating_to.called == fails
