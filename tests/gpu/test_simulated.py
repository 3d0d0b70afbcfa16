"""The simulated GPU behaves as CUDA does, wherever other tests rely on that."""

import copy
import io
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_magic as thunder
from gpu import backends, simulated

pytestmark = backends.needs("triton-simulated")


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def test_generated_kernels_run_and_are_counted():
    fast, x = thunder.jit(lambda x: (x.sin() * 2).softmax(-1)), randn(64, 40)
    for _ in range(2):
        fast(x)
    y = randn(64, 40)
    with simulated.counting() as counts:
        result = fast(y)
    assert counts.kernels + counts.graphs == 1 and not counts.synchronizations
    torch.testing.assert_close(result.cpu(), (y.cpu().sin() * 2).softmax(-1))


def test_operators_and_synchronizations_are_counted_by_name():
    xs = [randn(4) for _ in range(5)]
    with simulated.counting() as counts:
        torch._foreach_add_(xs, 1)
        (xs[0].view(2, 2).t() * 2).sum().item()
        xs[1].cpu()
    assert counts.operators == {"_foreach_add_": 1, "mul": 1, "sum": 1, "copy_": 1}
    assert counts.synchronizations == {"_local_scalar_dense": 1, "copy_": 1}
    assert xs[0]._version > xs[0].clone()._version


def test_memory_is_counted_limited_and_poisoned():
    before = torch.cuda.memory_allocated()
    with simulated.counting() as counts:
        x = torch.empty(1024, device="cuda")
        assert (x + 1).isnan().cpu().all()
    assert counts.peak - before == 2 * 4096 + 1024
    with simulated.memory_limit(before + 6000), pytest.raises(torch.OutOfMemoryError):
        x + 1
    del x
    assert torch.cuda.memory_allocated() == before


def test_devices_do_not_mix():
    assert (randn(3) + torch.tensor(1.0)).is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        randn(3) + torch.ones(3)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:1")


def test_a_bad_index_is_reported_by_the_next_synchronization():
    rows = F.embedding(torch.tensor([7], device="cuda"), randn(3, 2))
    assert rows.shape == (1, 2)
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        torch.cuda.synchronize()
    assert len(simulated.take_assertions()) == 1
    with pytest.raises(IndexError, match="Dimension out of range"):
        rows.index_select(5, torch.tensor([0], device="cuda"))


def test_tensors_are_saved_copied_and_pinned():
    x, file = randn(3, 4), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    alias = x.new_empty(0).set_(x.untyped_storage(), 0, (3, 4), (4, 1))
    pinned = x.cpu().pin_memory()
    for other in (torch.load(file), copy.deepcopy(x), alias, pinned.cuda(non_blocking=True)):
        assert other.is_cuda and other.equal(x)
    assert alias.data_ptr() == x.data_ptr() and pinned.is_pinned() and not x.cpu().is_pinned()


def test_the_generator_is_a_seed_and_an_offset():
    torch.cuda.init()
    generator, on_cpu = torch.cuda.default_generators[0], torch.get_rng_state()
    first, offset, second = randn(5), generator.get_offset(), randn(5)
    generator.set_offset(offset)
    assert offset > 0 and randn(5).equal(second) and not first.equal(second)
    assert torch.get_rng_state().equal(on_cpu)


@pytest.mark.parametrize(
    ("dtype", "has_mask", "kernel"),
    [
        (torch.float16, False, "flash"),
        (torch.float32, False, "efficient"),
        (torch.float32, True, "efficient"),
    ],
)
def test_fused_attention_has_the_cpus_values_and_gradients(dtype, has_mask, kernel):
    def attend(*operands):
        operands = [x.detach().requires_grad_() for x in operands]
        result = F.scaled_dot_product_attention(*operands, is_causal=not has_mask)
        return result, *torch.autograd.grad(result.square().sum(), operands)

    operands = [randn(2, 3, 5, 8, dtype=dtype) for _ in range(3)] + [randn(5, 5)] * has_mask
    with simulated.counting() as counts:
        results = attend(*operands)
    assert counts.operators[f"_scaled_dot_product_{kernel}_attention_backward"] == 1
    for result, expected in zip(
        results, attend(*(x.cpu().double() for x in operands)), strict=True
    ):
        tolerance = 16 * torch.finfo(dtype).eps * float(expected.detach().abs().max())
        torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_attentions_backward_repeats_its_dropout(dtype):
    query, value = randn(1, 1, 8, 8, dtype=dtype), torch.eye(8, device="cuda", dtype=dtype)
    value = value[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    (gradient,) = torch.autograd.grad(weights, value, value.detach())
    assert (weights == 0).any()
    torch.testing.assert_close(gradient, weights.mT)


def test_fused_rms_norm_has_the_cpus_values_and_gradients():
    def normalize(*operands):
        x, weight = operands = [x.detach().requires_grad_() for x in operands]
        result = F.rms_norm(x, weight.shape, weight)
        return [x.cpu() for x in (result, *torch.autograd.grad(result.sin().sum(), operands))]

    x, weight = randn(2, 3, 8), randn(8)
    with simulated.counting() as counts:
        torch.testing.assert_close(normalize(x, weight), normalize(x.cpu(), weight.cpu()))
    assert counts.operators["_fused_rms_norm_backward"] == 1


@pytest.mark.parametrize("fused", [False, True])
def test_eager_training_takes_cudas_branches(fused):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 3)
    model, scaler = nn.Sequential(*layers).cuda(), torch.GradScaler(init_scale=4.0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused or None)
    with simulated.counting() as counts:
        with torch.autocast("cuda"):
            loss = model(randn(5, 2, 4, 4)).log_softmax(-1).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    update = "_fused_adamw_" if fused else "_foreach_addcdiv_"
    for name in (update, "cudnn_batch_norm_backward", "convolution_backward", "native_dropout"):
        assert counts.operators[name] == 1, name
    assert loss.dtype == torch.float32 and counts.synchronizations.total() == (not fused)


def launch(body, tensor):
    from gpu.simulated import kernels

    head = "import triton\nimport triton.language as tl\n@triton.jit\ndef kernel(p):\n"
    spec = type("Spec", (), {"source": head + textwrap.indent(body, "    ")})
    spec.signature, spec.warps = ("*fp32",), 1
    address = torch.tensor([tensor.data_ptr()]).numpy().view("uint64")
    kernels.Kernel(spec, ()).run((1, 1, 1), [address])


@pytest.mark.parametrize(
    ("start", "count", "fault"), [(0, 16, "illegal memory access"), (1, 4, "misaligned")]
)
def test_a_kernels_faults_are_loud(start, count, fault):
    with pytest.raises(Exception, match=fault):
        launch(f"tl.store(p + tl.arange(0, {count}), 1.0)", randn(15)[start:])
    assert len(simulated.take_faults()) == 1


def test_a_kernels_assertion_is_a_device_side_one():
    launch("tl.device_assert(tl.load(p + tl.arange(0, 4)) < -9, 'too large')", randn(4))
    (message,) = simulated.take_assertions()
    assert "too large" in message


def test_a_capture_has_no_effect_and_a_replay_draws_eagers_numbers():
    def step():
        total.add_(F.dropout(x))
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) + torch.rand_like(x)

    x, graph = randn(1, 1, 4, 8), torch.cuda.CUDAGraph()
    total, state = torch.zeros_like(x), torch.cuda.get_rng_state()
    with torch.cuda.graph(graph):
        result = step()
        with pytest.raises(RuntimeError, match="during CUDA graph capture"):
            torch.cuda.default_generators[0].get_offset()
    assert not total.any() and torch.cuda.get_rng_state().equal(state)
    x.normal_()
    state = torch.cuda.get_rng_state()
    with simulated.counting() as counts:
        graph.replay()
        graph.replay()
    replayed, total = total, torch.zeros_like(x)
    torch.cuda.set_rng_state(state)
    step()
    assert counts.launches == 2 and result.equal(step()) and total.equal(replayed)


def test_a_capture_can_go_back_to_an_earlier_random_state():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        state, first = torch.cuda.get_rng_state(), randn(4)
        torch.cuda.set_rng_state(state)
        second, third = randn(4), randn(4)
    graph.replay()
    assert first.equal(second) and not first.equal(third)


@pytest.mark.parametrize(
    "wait", [torch.Tensor.item, torch.Tensor.nonzero, lambda x: x.copy_(torch.ones(1), True)]
)
def test_a_synchronization_ruins_a_capture(wait):
    x, graph = randn(1), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            wait(x)
        with pytest.raises(RuntimeError, match="previous error during capture"):
            graph.capture_end()


def test_graphs_that_share_a_pool_reuse_its_free_blocks():
    x, first, second = randn(8), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        _kept = (x + 1) * 2
    with torch.cuda.graph(second, pool=first.pool()):
        result = x - 1
    second.replay()
    assert result.equal(x - 1)
    first.replay()
    assert result.equal(x + 1)
    del x
    with pytest.raises(torch.AcceleratorError, match="uses freed memory"):
        first.replay()


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")  # from torch's own warm-up
def test_a_backward_is_captured_on_autograds_thread():
    model, x = nn.Linear(4, 4).cuda(), randn(2, 4)
    expected = torch.autograd.grad(model(x).square().sum(), model.weight)[0]
    graphed = torch.cuda.make_graphed_callables(model, (randn(2, 4),))
    graphed(x).square().sum().backward()
    assert model.weight.grad.equal(expected)
