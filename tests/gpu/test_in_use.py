"""What users do around kernels. The tests marked `on_gpu` need one, real or simulated."""

import copy
import runpy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_magic as thunder
from gpu import backends, simulated

on_gpu = backends.needs("nvfuser", "triton")


def function(x, y):
    return (x * 2 - y).relu().sum(-1)


def jit_and_compare(backend, fn, *args, calls=3):
    jitted = thunder.jit(fn, executors=[backend.executor], strict=True)
    for _ in range(calls):
        torch.testing.assert_close(jitted(*args), fn(*args))
    assert backend.executor.name in {claim.executor for claim in thunder.claims(jitted)}
    return jitted


def whole(backend, *shape):
    return torch.randint(-9, 9, shape, device=backend.device).float()


@backends.needs("nvfuser", "triton", "triton-interpret", "triton-compile", "nvfuser-compile")
def test_the_shown_code_is_a_script_that_needs_nothing_of_ours(backend, capsys, tmp_path):
    x, y = whole(backend, 5, 40), whole(backend, 40)
    jitted = jit_and_compare(backend, function, x, y)
    (code,) = {claim.code() for claim in thunder.claims(jitted) if claim.fusion}
    assert "thunder" not in code
    path = tmp_path / "script.py"
    path.write_text(code)
    script = runpy.run_path(path, run_name="script" if "compile" in backend.name else "__main__")
    assert [x.shape for x in script["make_inputs"]()] == [x.shape, y.shape]
    assert ("tensor(" in capsys.readouterr().out) == (script["__name__"] == "__main__")


def test_addresses_that_are_not_aligned(backend):
    memory = whole(backend, 64 * 256 + 3)
    jitted = jit_and_compare(backend, function, memory[:-3].view(64, 256), memory[:256].clone())
    for start in (1, 2, 3, 0):
        x, y = memory[start : start + 64 * 256].view(64, 256), memory.clone()[start : start + 256]
        torch.testing.assert_close(jitted(x, y), function(x, y))
    assert thunder.cache_misses(jitted) == 1


def test_a_number_that_changes(backend):
    def scaled(x, scale, shift):
        return (x * scale + shift).sum(-1)

    x = whole(backend, 8, 64)
    jitted = jit_and_compare(backend, scaled, x, 0.5, 1.0)
    for k in range(6):
        torch.testing.assert_close(jitted(x, 0.25 * k, -2.0 * k), scaled(x, 0.25 * k, -2.0 * k))
    assert thunder.cache_misses(jitted) <= 2


def test_inference_mode(backend):
    with torch.inference_mode():
        x = whole(backend, 8, 64)
        jit_and_compare(backend, lambda x: x.clamp_(-3, 3) + 1, x)


def test_threads(backend):
    x, y = whole(backend, 8, 64), whole(backend, 64)
    jitted, results = jit_and_compare(backend, function, x, y, calls=1), {}
    threads = [
        threading.Thread(target=lambda k=k: results.update({k: jitted(x + k, y)})) for k in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, {k: function(x + k, y) for k in range(4)})


def test_a_cpu_scalar_among_the_operands(backend):
    x = whole(backend, 8, 64)
    jit_and_compare(backend, lambda x, scale: (x * scale).abs().sum(-1), x, torch.tensor(3.0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.qkv, self.out = nn.Linear(32, 96, bias=False), nn.Linear(32, 50)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        logits = self.out(F.gelu(x + F.dropout(y, 0.1)))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())


@backends.needs("nvfuser", "triton", "triton-interpret", "nvfuser-meaning")
@pytest.mark.parametrize("autocast", [False, True])
def test_whole_training_steps(backend, autocast):
    def step(model, optimizer, tokens):
        optimizer.zero_grad()
        with torch.autocast(backend.device, torch.bfloat16, enabled=autocast):
            loss = model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    start, tokens = Block().to(backend.device), torch.randint(50, (4, 16), device=backend.device)
    jitted, curves = thunder.jit(step, executors=[backend.executor]), []
    for each in (jitted, step):
        torch.manual_seed(0)
        model = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        curves.append([each(model, optimizer, tokens) for _ in range(6)])
    torch.testing.assert_close(*curves, rtol=1e-2 if autocast else 1e-4, atol=0)
    assert thunder.cache_hits(jitted) >= 3, thunder.explain(jitted)


@on_gpu
def test_kernels_run_on_the_current_stream(backend):
    x, y = whole(backend, 4096 // backend.shrink, 4096), whole(backend, 4096)
    jitted, stream = jit_and_compare(backend, function, x, y), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(200):  # long enough for a kernel on another stream to overtake
            x += 1
        found = jitted(x, y)
    stream.synchronize()
    torch.testing.assert_close(found, function(x, y))


@on_gpu
def test_inside_the_users_own_graph(backend):
    x, y = whole(backend, 8, 64), whole(backend, 64)
    jitted, graph = jit_and_compare(backend, function, x, y), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = jitted(x, y)
    x += 1
    graph.replay()
    torch.testing.assert_close(found, function(x, y))


@on_gpu
def test_a_gpu_that_is_not_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    jit_and_compare(backend, function, whole(backend, 8, 64).to(1), whole(backend, 64).to(1))


@on_gpu
def test_more_than_two_billion_elements(backend):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    x = torch.zeros(2**31 + 4096, dtype=torch.bool, device="cuda")
    x[-1] = True
    jitted = thunder.jit(lambda x: ~x, executors=[backend.executor], check_kernels=False)
    for _ in range(2):
        found = jitted(x)
        assert found[:-1].all() and not found[-1]
    assert thunder.cache_hits(jitted) == 1


@on_gpu
@pytest.mark.skipif(simulated.is_installed(), reason="Inductor needs a real GPU")
def test_torch_compile_on_the_gpu(backend):
    x, y = whole(backend, 8, 64), whole(backend, 64)
    jitted = thunder.jit(function, executors=["torch_compile"], strict=True)
    for _ in range(3):
        torch.testing.assert_close(jitted(x, y), function(x, y))
    assert {claim.executor for claim in thunder.claims(jitted)} == {"torch_compile"}
