"""`cuda_graphs=True`, on a real GPU or on the simulated one."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import thunder_magic as thunder
from gpu import backends
from gpu.graphs import (
    Block,
    batches,
    fused,
    gpt,
    grads,
    layers,
    loss_of,
    mlp,
    on_torch,
    randn,
    twins,
    watching,
)
from thunder_compiler.errors import ThunderWarning
from thunder_compiler.executors.cuda_graphs import graph as graph_module

pytestmark = backends.needs("nvfuser", "triton")
BFLOAT16 = {"rtol": 0.05, "atol": 0.02}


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
    start, data, results = gpt(), batches(6), []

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


@pytest.mark.parametrize("options", [{"fused": True}, {"capturable": True}])
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_a_steady_optimizer_is_inside_the_graph(options):
    """So are a checkpoint's second run, and the gradient scaler."""

    def step(model, optimizer, scaler, tokens):
        optimizer.zero_grad()
        x = checkpoint(model[1], model[0](tokens), use_reentrant=False)
        scaler.scale(x.square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    start, data, results = gpt()[:2], batches(8), []
    for each in (step, on_torch(step)):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler(enabled="fused" in options)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, **options)
        for tokens in data[:5]:
            with watching() as seen:
                each(model, optimizer, scaler, tokens)
        optimizer.param_groups[0]["lr"] /= 2
        for tokens in data[5:]:
            each(model, optimizer, scaler, tokens)
        results.append(list(model.parameters()))
    assert_close(*results)
    assert seen.replays == 1 and seen.launches in (None, 2)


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
        for k in range(20):
            weight = nn.Parameter(randn(256)[4 * k + 8 :][:64].view(8, 8))
            for _ in range(2):
                assert_close(jitted(x, weight), layers(x, weight))
    assert 0 < seen.captures <= 10
    weight = nn.Parameter(randn(68)[4:].view(8, 8))  # This one stays, where no other has been.
    with watching() as seen, torch.no_grad():
        for _ in range(300):
            jitted(x, weight)
    assert seen.captures == 1 and seen.replays


def test_the_user_hears_of_a_stretch_that_is_never_replayed():
    jitted, x = on_torch(layers), randn(4, 8)
    with pytest.warns(ThunderWarning, match="the address of weight changes") as caught:
        for _ in range(300):
            jitted(x, nn.Parameter(randn(8, 8), requires_grad=False))
    assert sum(w.category is ThunderWarning for w in caught) == 1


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


def test_inputs_that_share_memory_in_a_stretch_that_is_cut_again():
    def function(x, weight, scale):
        x[1].zero_()
        y = layers(x, weight) * scale
        return layers(y, weight), 1 / y.sum().item()

    jitted, weight = on_torch(function), randn(8, 8)
    for scale in range(6):
        ours = randn(4, 8)
        theirs = ours.clone()
        with watching() as seen:
            found = jitted(ours, weight, scale + 0.5)
        assert_close((found, ours), (function(theirs, weight, scale + 0.5), theirs))
    assert seen.replays >= 1


def test_a_cache_that_is_written_at_a_moving_position():
    def function(x, weight, cache, position):
        cache[position] = layers(x, weight)[0]
        return layers(x + cache.sum(0), weight), x[:0] * 2

    jitted, weight, ours = on_torch(function), randn(8, 8), randn(16, 8)
    theirs = ours.clone()
    for position in range(6):
        x = randn(1, 8)
        with watching() as seen:
            found = jitted(x, weight, ours, position)
        assert_close((found, ours), (function(x, weight, theirs, position), theirs))
    assert (seen.captures, seen.replays) == (0, 2)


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
                y = checkpoint(model, x, use_reentrant=False)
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


def test_no_graph_borrows_the_workspace_of_another(monkeypatch):
    """Torch keeps cuBLAS's workspace for each stream, and frees it with any of its graphs."""
    workspaces, used, end = {}, [], torch.cuda.CUDAGraph.capture_end

    def noting_end(graph):
        end(graph)
        stream = torch.cuda.current_stream().cuda_stream
        used.append(workspaces.setdefault(stream, graph.pool()) == graph.pool())
        weakref.finalize(graph, workspaces.pop, stream, None)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", noting_end)
    functions, x = [on_torch(layers) for _ in range(3)], randn(8, 8)
    with watching() as seen:
        for jitted in functions * 3:
            jitted(x, x)
    assert seen.captures == 3 and all(used[1::2]) and len(used) == 6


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
