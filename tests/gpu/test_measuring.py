"""`bench` and `verify` on CUDA tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_magic as thunder
from gpu import backends
from support import assert_same
from thunder_compiler.ir import Op, Value

pytestmark = backends.needs("nvfuser", "triton")


def training(**options):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(), nn.Linear(16, 4)).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.GradScaler()

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    def state():
        tensors = [*model.parameters(), *(x for s in optimizer.state.values() for x in s.values())]
        return [x.detach().clone() for x in (*tensors, torch.cuda.get_rng_state())]

    batch = torch.randn(6, 8, device="cuda"), torch.randint(4, (6,), device="cuda")
    step(*batch)
    return thunder.jit(step, **options), batch, state


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_training_step_is_measured_and_left_as_it_was(backend, cuda_graphs):
    step, batch, state = training(executors=[backend.executor], cuda_graphs=cuda_graphs)
    before = state()
    verdict, timing = thunder.verify(step, *batch), thunder.bench(step, *batch)
    assert verdict and "not compiled" not in f"{verdict}{timing}", verdict
    assert timing.eager > 0 and timing.compiled > 0
    assert cuda_graphs or backend.executor.name in str(timing)
    assert_same(state(), before, rtol=0, atol=0)


def test_the_backward_of_a_module_is_measured(backend):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).cuda()
    jitted, x = thunder.jit(layer, executors=[backend.executor]), torch.randn(2, 4, 16).cuda()
    verdict = thunder.verify(jitted, x)
    assert verdict and "not compiled" not in str(verdict), verdict
    assert "backward" in str(thunder.bench(jitted, x))


def test_verify_finds_a_pass_that_draws_other_numbers(backend):
    def drawing_again(trace):
        draw = Op(
            torch.ops.aten.rand_like.default, trace.inputs, {}, Value("t", trace.inputs[0].type)
        )
        return trace.with_ops([*trace.ops, draw])

    def function(x):
        return torch.rand_like(x) + x

    jitted = thunder.jit(function, executors=[backend.executor], transforms=[drawing_again])
    verdict = thunder.verify(jitted, torch.randn(4, device="cuda"))
    assert not verdict and "random state" in str(verdict)
