"""Our CUDA graphs and the user's own, on a real GPU or on the simulated one."""

import contextlib
import copy
import gc
import threading
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import thunder_magic as thunder
from gpu import backends, simulated
from thunder_compiler.errors import ThunderWarning
from thunder_compiler.executors.cuda_graphs import graph as graph_module

pytestmark = backends.needs("nvfuser", "triton")
BFLOAT16 = {"rtol": 0.05, "atol": 0.02}


@dataclass
class Seen:
    captures: int = 0
    pools: list = field(default_factory=list)  # that of each replay
    copies: int = 0  # tensors that were copied into or out of a graph
    launches: int | None = None  # outside graphs; only the simulated device knows

    @property
    def replays(self):
        return len(self.pools)


@contextlib.contextmanager
def watching():
    seen, kind = Seen(), torch.cuda.CUDAGraph
    begin, replay, copy_all = kind.capture_begin, kind.replay, graph_module.copy_all

    def counted_begin(graph, pool=None, **options):
        seen.captures += pool is not None
        begin(graph, pool, **options)

    def counted_replay(graph):
        seen.pools.append(graph.pool())
        replay(graph)

    def counted_copies(pairs):
        pairs = list(pairs)
        seen.copies += len(pairs)
        copy_all(pairs)

    counting = simulated.counting() if simulated.is_installed() else contextlib.nullcontext()
    with pytest.MonkeyPatch.context() as patch, counting as counts:
        patch.setattr(kind, "capture_begin", counted_begin)
        patch.setattr(kind, "replay", counted_replay)
        patch.setattr(graph_module, "copy_all", counted_copies)
        yield seen
    if counts:
        seen.launches = counts.launches - counts.graphs


def on_torch(function):
    return thunder.jit(function, executors=[], cuda_graphs=True)


def fused(function, cuda_graphs=True):
    return thunder.jit(function, executors=backends.ON_CUDA, cuda_graphs=cuda_graphs)


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def layers(x, weight):
    return ((x @ weight).tanh() @ weight).sigmoid()


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.Tanh()).cuda()


def twins(make, jit=on_torch):
    model = make()
    return jit(copy.deepcopy(model)), model


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))
        self.dropout = dropout

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.out(y.transpose(1, 2).flatten(2)), self.dropout)
        return x + self.mlp(self.second(x))


def gpt(dropout=0.0):
    blocks = [Block(16, dropout) for _ in range(3)]
    return nn.Sequential(nn.Embedding(20, 16), *blocks, nn.Linear(16, 20)).cuda()


def batches(count):
    return [torch.randint(20, (2, 8), device="cuda") for _ in range(count)]


def loss_of(model, tokens, autocast=False):
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


# Transformers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inference_is_one_graph(dtype):
    jitted, model = twins(lambda: gpt().to(dtype), fused)
    data = batches(5)
    with torch.inference_mode():
        found = [jitted(tokens) for tokens in data[:3]]
        with watching() as seen:
            found += [jitted(tokens) for tokens in data[3:]]
        assert_close(found, list(map(model, data)), **BFLOAT16 if dtype.itemsize == 2 else {})
    assert (seen.captures, seen.replays, seen.copies) == (0, 2, 4)
    assert seen.launches in (None, 4)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_lengths_that_attention_returns_are_not_checked(cuda_graphs):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q)

    jitted = thunder.jit(attend, executors=[], cuda_graphs=cuda_graphs)
    for _ in range(2):
        q = randn(1, 2, 8, 8).bfloat16().requires_grad_()
        found, expected = (torch.autograd.grad(f(q).sum(), q) for f in (jitted, attend))
        assert_close(found, expected)
    names = [leaf.name for op in thunder.last_traces(jitted)[0].ops for leaf in op.leaves()]
    assert any(name.startswith("_scaled_dot_product") for name in names) and "check" not in names
    assert thunder.cache_hits(jitted) == 1


@pytest.mark.parametrize(
    ("jit", "autocast", "dropout"), [(fused, False, 0.1), (on_torch, True, 0.1)]
)
def test_a_module_trains_as_two_graphs(jit, autocast, dropout):
    models, data, results = twins(lambda: gpt(dropout), jit), batches(5), []
    for model in reversed(models):
        torch.manual_seed(1)
        results.append([])
        for tokens in data:
            model.zero_grad()
            with watching() as seen:
                loss = loss_of(model, tokens, autocast)
                loss.backward()
            results[-1].append((loss, grads(model)))
    assert_close(*results, **BFLOAT16 if autocast else {})
    assert (seen.captures, seen.replays, len(set(seen.pools))) == (0, 2, 1)
    # The tokens go into both, and the logits and the gradients out. No activation is copied.
    assert seen.copies == 2 + 2 + len(grads(model))
    assert seen.launches is None or seen.launches <= 16


@pytest.mark.parametrize(
    ("jit", "kind", "autocast"),
    [(fused, "foreach", False), (fused, "fused", True), (on_torch, "foreach", True)],
)
def test_a_whole_step_is_at_most_three_graphs(jit, kind, autocast):
    start, data, results = gpt(), batches(7), []

    def step(model, optimizer, tokens):
        optimizer.zero_grad()
        loss = loss_of(model, tokens, autocast)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    for each in (step, jit(step)):
        model, losses = copy.deepcopy(start), []
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, **{kind: True})
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        for tokens in data:
            with watching() as seen:
                losses.append(each(model, optimizer, tokens))
            schedule.step()
        steps = [state["step"] for state in optimizer.state.values()]
        results.append((losses, list(model.parameters()), grads(model), steps))
    assert_close(*results, **BFLOAT16 if autocast else {})
    assert seen.captures == 0 and 1 <= seen.replays <= 3 and len(set(seen.pools)) == 1
    # The tokens go in, and the loss and the gradients out. Torch's own update is a second graph.
    assert seen.copies <= 2 + len(grads(model)) * (2 if jit is on_torch else 1)
    assert seen.launches is None or seen.launches <= 12


def test_llama_decodes_as_one_graph():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 20}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).cuda().eval(), batches(1)[0]

    def decode(tokens, cache):
        return model(tokens, past_key_values=cache).logits[:, -1]

    def generate(each):
        cache = transformers.StaticCache(config, max_cache_len=16)
        logits = [decode(prompt, cache)]
        for _ in range(4):
            tokens = logits[-1].argmax(-1, keepdim=True)
            with watching() as seen:
                logits.append(each(tokens, cache))
        return logits, seen

    jitted = fused(decode)
    with torch.no_grad():
        expected, _ = generate(decode)
        for _ in range(2):  # the second has a new cache
            found, seen = generate(jitted)
            assert_close(found, expected)
            assert (seen.captures, seen.replays, seen.copies) == (0, 1, 2)
            assert seen.launches in (None, 2)


# Inputs and results


def test_results_stay_valid():
    jitted, weight, xs = on_torch(layers), randn(8, 8), [randn(4, 8) for _ in range(8)]
    with watching() as seen:
        results = [jitted(x, weight) for x in xs]
    assert_close(results, [layers(x, weight) for x in xs])
    assert (seen.captures, seen.replays) == (1, 6)


def test_weights_that_change_or_move_are_seen_and_never_copied():
    jitted, model = twins(mlp)
    with torch.no_grad():
        for _ in range(7):
            for parameter in (*jitted.parameters(), *model.parameters()):
                parameter.data = parameter * 0.9
            for _ in range(3):
                for parameter in (*jitted.parameters(), *model.parameters()):
                    parameter.add_(0.1)
                x = randn(4, 8)
                with watching() as seen:
                    found = jitted(x)
                assert_close(found, model(x))
            assert (seen.replays, seen.copies) == (1, 2)


def test_weights_that_never_stay_are_not_captured_for_ever():
    jitted, x = on_torch(layers), randn(4, 8)
    with watching() as seen, torch.no_grad():
        for _ in range(20):
            weight = nn.Parameter(randn(8, 8))
            for _ in range(2):
                assert_close(jitted(x, weight), layers(x, weight))
    assert 0 < seen.captures <= 10


def test_layers_that_share_a_function_have_a_graph_each():
    jitted, weights = on_torch(layers), [nn.Parameter(randn(8, 8)) for _ in range(6)]
    for _ in range(5):
        x, results = randn(4, 8), []
        for each in (layers, jitted):
            with watching() as seen:
                y = x
                for weight in weights:
                    y = each(y, weight)
                results.append(torch.autograd.grad(y.sum(), weights))
        assert_close(*results)
    assert (seen.captures, seen.replays, len(set(seen.pools))) == (0, 12, 1)


def test_an_input_that_costs_more_to_copy_than_a_graph_saves():
    def function(x):
        return x[:4].sin().cos().exp()

    jitted = on_torch(function)
    with watching() as seen:
        for _ in range(4):
            x = randn(1 << 22)
            assert_close(jitted(x), function(x))
    assert (seen.captures, seen.copies, thunder.cache_hits(jitted)) == (0, 0, 3)


@pytest.mark.parametrize("moves", [False, True])
def test_each_call_writes_once(moves):
    def function(x, state):
        state[:2].add_(layers(x, state)[:2])
        return state.mul_(0.5) @ state

    jitted, ours = on_torch(function), randn(8, 8)
    theirs, kept = ours.clone(), []
    with watching() as seen:
        for _ in range(7):
            kept.append(ours)
            x, ours = randn(4, 8), ours.clone() if moves else ours
            assert_close((jitted(x, ours), ours), (function(x, theirs), theirs))
    assert moves or ours._version == theirs._version
    assert seen.replays == 5


def test_views_and_strides_are_eagers():
    def function(x, weight):
        y = layers(x, weight)
        return y, y.t(), x[1:], y.t() * 2

    jitted, weight, data = on_torch(function), randn(8, 8), randn(6, 9)
    with watching() as seen:
        for row in data:  # at odd addresses
            x = row[1:].expand(4, 8)
            found = jitted(x, weight)
            assert_close(found, function(x, weight), check_stride=True)
            assert found[0].data_ptr() == found[1].data_ptr()
            assert found[2].data_ptr() == x.data_ptr()
    assert seen.replays >= 3


def test_a_number_cuts_a_graph_only_once_it_changes():
    def function(x, weight, scale):
        return layers(1 / (layers(x, weight) * scale), weight)

    jitted, x, weight, replays = on_torch(function), randn(1, 1), randn(1, 1), []
    for scale in (0.0, 0.0, 0.0, 0.0, -0.0, 1.5, 2.5, 3.5):
        with watching() as seen:
            assert_close(jitted(x, weight, scale), function(x, weight, scale))
        replays.append(seen.replays)
    assert replays[3] == 1 and replays[-1] == 2


def test_branches_are_not_frozen():
    def function(x, weight):
        y = layers(x, weight) * x
        return layers(y, weight) if y.sum() > 0 else y

    jitted, x, weight = on_torch(function), randn(4, 8).abs(), randn(8, 8)
    for _ in range(4):
        with watching() as seen:
            assert_close(jitted(x, weight), function(x, weight))
    assert (seen.replays, len(set(seen.pools))) == (2, 1)
    x.neg_()
    assert_close(jitted(x, weight), function(x, weight))


def test_work_on_the_host_moves_out_of_the_way():
    def function(x, weight, table, counter):
        y = layers(x, weight)
        counter += 1
        y = layers(y + table.sin().to("cuda"), weight)
        total = y.sum().item()
        return layers(y, weight), total, counter * 2

    jitted, x, weight = on_torch(function), randn(4, 8), randn(8, 8)
    ours, theirs = torch.zeros(()), torch.zeros(())
    for _ in range(5):
        table = torch.randn(8)
        with watching() as seen:
            found = jitted(x, weight, table, ours)
        assert_close(found, function(x, weight, table, theirs))
    assert seen.replays == 1


def test_random_numbers_are_eagers():
    def function(x, weight, rate):
        y = layers(F.dropout(layers(x, weight)), weight)
        noise = torch.rand(8).to("cuda") * torch.rand_like(x) * rate
        return layers(F.dropout(y), weight) + noise

    jitted, x, weight, results = on_torch(function), randn(4, 8), randn(8, 8), []
    with watching() as seen:
        for each in (jitted, function):
            torch.manual_seed(0)
            results.append([each(x, weight, 1.5 + k) for k in range(6)] + [randn(3)])
    assert_close(*results)
    assert seen.replays >= 3


def test_a_change_of_precision_is_seen(request):
    jitted, x, weight = on_torch(layers), randn(4, 8), randn(8, 8)
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    for matmul.fp32_precision in ("ieee", "tf32"):
        with watching() as seen:
            for _ in range(3):
                assert_close(jitted(x, weight), layers(x, weight))
        assert seen.captures == 1


# Saved activations


def test_several_pending_calls_with_attentions_dropout():
    """Calls beyond the fourth, and each first backward, run without a graph."""
    models, data, results = twins(lambda: Block(16, 0.25).cuda()), randn(3, 6, 2, 8, 16), []
    for model in reversed(models):
        torch.manual_seed(1)
        for xs in data:
            with watching() as seen:
                losses = [model(x).square().mean() for x in xs]
                for k in (2, 0, 5, 1, 4, 3):
                    losses[k].backward()
        results.append(grads(model))
    assert_close(*results)
    assert (seen.captures, seen.replays, len(set(seen.pools))) == (0, 8, 4)


def test_a_retained_graph_outlasts_later_calls():
    results = []
    for model in reversed(twins(mlp)):
        torch.manual_seed(1)
        for _ in range(4):
            model(randn(4, 8)).sum().backward()
        with watching() as seen:
            kept = model(randn(4, 8)).sum()
            kept.backward(retain_graph=True)
            for _ in range(3):
                model(randn(4, 8)).sum().backward()
            kept.backward()
        results.append(grads(model))
    assert_close(*results)
    assert seen.replays == 9


def test_gradients_accumulate_and_stay():
    results = []
    for model in reversed(twins(mlp)):
        torch.manual_seed(1)
        results.append([])
        with watching() as seen:
            for _ in range(4):
                model.zero_grad()
                for _ in range(2):
                    model(randn(4, 8)).sum().backward()
                results[-1].append(grads(model))
    assert_close(*results)
    assert (seen.captures, seen.replays) == (2, 12)


def test_what_a_hook_keeps_is_not_overwritten():
    jitted, kept = on_torch(mlp()), []
    for _ in range(4):
        jitted(randn(4, 8)).sum().backward()

    def pack(tensor):
        kept.append((tensor.untyped_storage(), tensor.untyped_storage().tolist()))
        return tensor.detach()

    with watching() as seen:
        for _ in range(3):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                jitted(randn(4, 8)).sum().backward()
    assert seen.replays == 6 and all(storage.tolist() == then for storage, then in kept)


def test_shapes_share_a_pool_in_any_order():
    results = []
    for model in reversed(twins(mlp)):
        torch.manual_seed(1)
        with watching() as apart:
            for rows in (40, 4) * 4:
                model(randn(rows, 8)).sum().backward()
        with watching() as together:
            for order in [(40, 4), (4, 40)] * 3:
                sum(model(randn(rows, 8)).sum() for rows in order).backward()
        results.append(grads(model))
    assert_close(*results)
    assert len(set(apart.pools)) == 1 and together.replays >= 22


def test_second_derivatives_and_checkpoints():
    results = []
    for model in reversed(twins(mlp)):
        torch.manual_seed(1)
        with watching() as seen:
            for _ in range(5):
                x = randn(4, 8).requires_grad_()
                (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
                y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
                (slope.square().sum() + y.sum()).backward()
        results.append(grads(model))
    assert_close(*results)
    assert seen.replays >= 6


# Other functions, streams and threads


def test_two_functions_interleave_and_one_is_dropped():
    (first, first_eager), (second, second_eager) = twins(mlp), twins(mlp)
    for _ in range(5):
        x = randn(4, 8).requires_grad_()
        first(second(first(x))).sum().backward()
        first_eager(second_eager(first_eager(x))).sum().backward()
    parameters, pending = list(first.parameters()), first(x).sum()
    del first
    gc.collect()
    torch.cuda.empty_cache()
    with watching() as seen:
        second(x).sum().backward()
    pending.backward()
    (first_eager(x).sum() + second_eager(x).sum()).backward()
    assert_close(
        [p.grad for p in parameters] + grads(second), grads(first_eager) + grads(second_eager)
    )
    assert seen.replays == 2


def test_a_dropped_function_gives_its_memory_back():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    jit, x = thunder.jit(executors=[], cuda_graphs=True), randn(1 << 18).requires_grad_()
    jitted, before = jit(lambda x: x.sin().sin().sin().sum()), reserved()
    for _ in range(4):
        torch.autograd.grad(jitted(x), x)
    assert reserved() > before
    del jitted
    assert reserved() <= before


def test_streams_and_threads():
    jitted, model = twins(mlp)
    xs, found = [randn(4, 8) for _ in range(18)], {}
    torch.cuda.synchronize()

    def work(positions):
        with torch.cuda.stream(torch.cuda.Stream()):
            for k in positions:
                x = xs[k].clone().requires_grad_()
                found[k] = torch.autograd.grad(jitted(x).sum(), x)
            torch.cuda.current_stream().synchronize()

    work(range(6))
    threads = [threading.Thread(target=work, args=(range(k, 18, 2),)) for k in (6, 7)]
    with watching() as seen:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for k, x in enumerate(xs):
        assert_close(found[k], torch.autograd.grad(model(x.requires_grad_()).sum(), x))
    assert seen.replays >= 20


def test_a_replay_waits_for_the_streams_that_use_its_memory(monkeypatch):
    jitted, other, x = on_torch(mlp()), on_torch(layers), randn(8, 8)
    for _ in range(4):
        jitted(x).sum().backward()
        other(x, x)
    first, second, third = (torch.cuda.Stream() for _ in range(3))
    waits, wait = [], torch.cuda.Stream.wait_stream
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *s: waits.append(s) or wait(*s))
    with torch.cuda.stream(first):
        jitted(x)
    waits.clear()
    with torch.cuda.stream(second):
        other(x, x)
    with torch.cuda.stream(third):
        jitted(x)
    assert waits == [(second, first), (third, second), (third, first)]


def test_a_failed_capture_costs_only_a_warning(monkeypatch):
    def function(x, weight):
        return F.dropout(layers(x, weight))

    jitted, weight, results = on_torch(function), randn(8, 8), []
    with monkeypatch.context() as patch:
        patch.setattr(graph_module, "empty_like", lambda x: x.sum().item())  # it waits for the GPU
        with watching() as seen, pytest.warns(ThunderWarning, match="without a CUDA") as caught:
            for each in (function, jitted):
                torch.manual_seed(0)
                results.append([each(randn(4, 8), weight) for _ in range(6)])
    assert_close(*results)
    assert sum(w.category is ThunderWarning for w in caught) == 1 and seen.replays == 0
    test_results_stay_valid()


def test_nothing_on_the_cpu_is_captured():
    jitted = thunder.jit(layers, cuda_graphs=True)
    with watching() as seen:
        for _ in range(4):
            jitted(torch.randn(4, 8), torch.randn(8, 8))
    assert thunder.cache_hits(jitted) == 3 and seen.captures == 0


# The user's own graph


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
    from thunder_compiler.executors.gpu import reference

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
