"""`torch.cuda`, `torch.accelerator` and `GradScaler` inside a jitted function."""

import copy

import pytest
import torch
from torch import accelerator, cuda, nn

import thunder_magic as thunder
from gpu import backends, simulated
from support import agree

pytestmark = backends.needs("triton")
counted = backends.needs("triton-simulated")


def randn():
    return torch.randn(8, 8, device="cuda")


@pytest.mark.parametrize(
    "call",
    [
        cuda.is_available,
        cuda.is_bf16_supported,
        cuda.current_device,
        cuda.get_device_name,
        cuda.is_current_stream_capturing,
        cuda.empty_cache,
        accelerator.current_device_index,
        accelerator.empty_cache,
        lambda: cuda.get_device_capability("cuda:0") >= (8, 0),
        lambda: cuda.get_device_properties(0).multi_processor_count,
        lambda: cuda.set_device(0),
        lambda: cuda.default_stream().cuda_stream,
        lambda: (cuda.manual_seed(3), randn()),
        lambda: (cuda.manual_seed_all(cuda.initial_seed() + 1), randn()),
    ],
)
def test_calls_that_compile(call):
    agree(lambda x: (call(), x + randn()), randn, strict=True)


@pytest.mark.parametrize(
    "context",
    [
        lambda x: torch.autocast("cuda", torch.bfloat16),
        lambda x: torch.autocast("cuda"),
        lambda x: cuda.device(x.device),
        lambda x: cuda.device_of(x),
        lambda x: cuda.stream(None),
        lambda x: accelerator.device_index(0),
        lambda x: torch.random.fork_rng([0]),
    ],
)
def test_contexts_that_compile(context):
    def function(x):
        with context(x):
            y = x @ randn()
        return y, randn()

    agree(function, randn, strict=True)


def test_the_current_stream_is_guarded():
    jitted, x = thunder.jit(lambda x: (x + 1, cuda.current_stream().cuda_stream)), randn()
    for stream in [cuda.current_stream(), cuda.Stream()] * 2:
        with cuda.stream(stream):
            assert jitted(x)[1] == stream.cuda_stream
    assert thunder.cache_hits(jitted) == 2


@counted
@pytest.mark.parametrize(
    "wait",
    [cuda.synchronize, accelerator.synchronize, lambda: cuda.current_stream().synchronize()],
)
def test_a_wait_stays_between_a_copy_and_its_reader(wait):
    def function(x):
        on_host = (x * 2).to("cpu", non_blocking=True)
        wait()
        return on_host.cumsum(0)

    jitted, x = agree(function, randn, strict=True), randn()
    text = str(thunder.last_traces(jitted)[-1])
    assert text.index("non_blocking") < text.index("synchronize(") < text.rindex("cumsum")
    with simulated.counting() as counts:
        jitted(x)
    assert counts.synchronizations["device"] + counts.synchronizations["stream"] == 2


def on_another_stream():
    with cuda.stream(cuda.Stream()):
        pass


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (on_another_stream, "streams or events"),
        (lambda: cuda.Event().record(), "streams or events"),
        (lambda: cuda.current_stream().wait_stream(cuda.default_stream()), "streams or events"),
        (cuda.CUDAGraph, "a CUDA graph"),
        (cuda.max_memory_allocated, "the GPU's memory"),
        (cuda.reset_peak_memory_stats, "the GPU's memory"),
        (cuda.mem_get_info, "the GPU's memory"),
        (accelerator.memory_allocated, "the GPU's memory"),
    ],
)
def test_calls_that_fall_back_say_why(call, reason):
    jitted, x = thunder.jit(lambda x: (call(), x + 1)[1]), randn()
    assert jitted(x).equal(x + 1)
    assert reason in thunder.explain(jitted)


def test_another_gpu_is_not_made_current():
    jitted = thunder.jit(lambda: cuda.set_device(cuda.device_count()))
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        jitted()
    assert "another GPU" in thunder.explain(jitted)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_steps_that_overflow(fused):
    def step(model, optimizer, scaler, x):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    start, jitted, runs = nn.Linear(8, 8).cuda(), thunder.jit(step, strict=True), []
    batches = [randn() * (1e4 if k in (3, 6, 7) else 1) for k in range(10)]
    for each in (jitted, step):
        model, scaler = copy.deepcopy(start), torch.GradScaler(init_scale=64, growth_interval=2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused or None)
        scales = [each(model, optimizer, scaler, x) for x in batches]
        runs.append((scales, model.state_dict(), optimizer.state[model.bias]["step"]))
    assert runs[0][0] == runs[1][0] and runs[0][2] == 7
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-5)
    assert thunder.cache_hits(jitted) == (8 if fused else 7), thunder.explain(jitted)


@counted
def test_memory_runs_out_while_the_backward_is_recorded():
    def loss_of(x):
        return x.sin().sum()

    jitted, x = thunder.jit(loss_of), torch.randn(4096, device="cuda", requires_grad=True)
    with simulated.memory_limit(cuda.memory_allocated() + x.nbytes * 3 // 2):
        jitted(x)
    assert "memory ran out" in thunder.explain(jitted)
    for _ in range(3):
        x.grad = None
        with simulated.counting() as counts:
            jitted(x).backward()
    assert thunder.cache_hits(jitted) == 2 and "sin" not in counts.operators
    torch.testing.assert_close(x.grad, x.detach().cos())
