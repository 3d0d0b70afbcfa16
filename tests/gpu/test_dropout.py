"""Dropout inside fused kernels draws eager's numbers, and torch keeps it where it might not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import thunder_magic as thunder
from gpu import backends, simulated
from gpu.traces import triton_regions
from support import assert_same
from thunder_compiler.executors.gpu import dropout
from thunder_compiler.executors.triton import TritonExecutor
from thunder_compiler.executors.triton.program import Program, compile_kernel
from thunder_compiler.ir import TensorType, Value, curand, prims

on_cuda = backends.needs("triton")
on_simulation = backends.needs("triton-simulated")

# The counter, the key and the result, from the known-answer tests of Random123.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "words"), KNOWN_ANSWERS)
def test_philox_gives_the_known_answers(counter, key, words):
    found = curand.philox(key[1] << 32 | key[0], list(map(torch.tensor, counter)))
    assert list(map(int, found)) == words


@on_simulation
def test_the_model_of_torchs_kernel_gives_the_known_answers():
    from gpu.simulated.dropout import curand_uniform4, philox4x32_10

    for counter, key, words in KNOWN_ANSWERS:
        assert philox4x32_10(counter, key) == words
    first, *_ = next(curand_uniform4(0, torch.arange(4).numpy(), 0))
    # A GPU prints these for `torch.rand(4)` after `torch.manual_seed(0)`.
    assert first.tolist() == pytest.approx([0.3990, 0.5167, 0.0249, 0.9401], abs=5e-5)


@backends.needs("triton-compile")
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_four_elements_share_one_run_of_philox(capability):
    def build(emit, x, seed, offset):
        mask = emit.dropout_mask(x.tensor.numel, seed, offset, 3 << 30, 270_336, 8, x.tensor.device)
        return emit.where(mask, x, 0)

    x = Value("x", TensorType.dense([1 << 22], torch.bfloat16, torch.device("cpu")))
    (region,) = triton_regions(build, x, Value("seed", int), Value("offset", int))
    (launch,) = Program(region, lambda _: backends.H100).launches
    each = x.tensor.numel // (launch.kernel.programs * launch.kernel.warps * 32)
    code = compile_kernel(launch.kernel, (), capability).asm["ptx"]
    assert f".target sm_{capability}" in code
    assert 0 < code.count("mul.hi.u32") <= 20 * each // 4  # ten rounds of two products


def most_threads():
    facts = torch.cuda.get_device_properties(0)
    return facts.multi_processor_count * facts.max_threads_per_multi_processor


def agree(function, *shapes, dtype=torch.float32, backward=False, exact=True, **options):
    """Results, gradients and the generator must be eager's, also for a seed above 63 bits."""
    jitted = thunder.jit(function, **{"executors": ["triton"], "strict": True} | options)
    for seed in (0, 1, 2**64 - 5):
        seen = []
        for run in (jitted, function):
            torch.manual_seed(seed)
            xs = [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]
            result = run(*[x.requires_grad_(backward) for x in xs])
            if backward:
                result.backward(torch.randn_like(result))
            seen.append((result, [x.grad for x in xs], torch.cuda.get_rng_state()))
        assert_same(*seen, **{"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-4})
    assert thunder.cache_hits(jitted) == 2
    return jitted


def masks_in(traces):
    return sum(leaf.target is prims.dropout_mask for op in traces[-1].ops for leaf in op.leaves())


def reason_of(jitted):
    assert not masks_in(thunder.last_traces(jitted))
    (claim,) = (
        claim for claim in thunder.claims(jitted) if claim.op in ("dropout", "native_dropout")
    )
    assert claim.executor == "torch"
    return claim.declined["triton"]


@on_cuda
@pytest.mark.parametrize(
    ("dtype", "extra", "grids"),
    [
        *((torch.bfloat16, extra, 0) for extra in (8, 4, 2, 1)),
        *((dtype, 8, 0) for dtype in (torch.float16, torch.float32, torch.float64)),
        *((torch.float16, extra, grids) for extra, grids in ((8, 8), (4, 4), (2, 2), (1, 4))),
    ],
    ids=str,
)
def test_each_vector_width_and_size(dtype, extra, grids):
    """The large ones take the whole GPU's threads into a second turn."""
    length = grids * most_threads() + 592 + extra
    jitted = agree(lambda x: F.dropout(-x, 0.1) * 2, (length,), dtype=dtype)
    assert masks_in(thunder.last_traces(jitted)) == 1


LAYOUTS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "transposed and odd": lambda x: x[:5, :3, :7].clone().permute(2, 0, 1),
    "with gaps": lambda x: x[:, ::2].transpose(0, 1),
    "expanded": lambda x: x[0].expand(3, -1, -1),
    "starting within a vector": lambda x: x.view(-1)[2:402],
    "written in place within a vector": lambda x: x.view(-1)[1:401].mul_(2),
    "single": lambda x: x[0, 0, 0],
}


@on_cuda
@pytest.mark.parametrize("view", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(view):
    jitted = agree(lambda x: F.dropout(view(-x), 0.4), (6, 10, 16))
    assert masks_in(thunder.last_traces(jitted)) == 1


@on_cuda
def test_draws_keep_their_order_among_others_and_count_when_unused():
    def function(x):
        first = F.dropout(-x, 0.5)
        F.dropout(first, 0.2)
        return F.dropout(torch.rand_like(x) + first, 0.7) + torch.rand_like(x)

    assert masks_in(thunder.last_traces(agree(function, (40, 24)))) == 2


def residual(x, skip, weight):
    return F.layer_norm(F.dropout(x + weight, 0.1) + skip, weight.shape, weight)


@on_cuda
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_backward_draws_the_mask_again_and_saves_none(checkpointed):
    def function(*xs):
        return checkpoint(residual, *xs, use_reentrant=False) if checkpointed else residual(*xs)

    jitted = agree(function, (30, 64), (30, 64), (64,), backward=True, exact=False)
    forward, backward = thunder.last_traces(jitted), thunder.last_backward_traces(jitted)
    assert masks_in(forward) == 1 and masks_in(backward) >= 1
    assert all(v.tensor.dtype != torch.bool for v in forward[-1].outputs if v.is_tensor)


@on_simulation
def test_bias_dropout_residual_and_norm_are_one_launch():
    jitted = agree(residual, (30, 64), (30, 64), (64,), exact=False)
    xs = [torch.randn(shape, device="cuda") for shape in ((30, 64), (30, 64), (64,))]
    with simulated.counting() as counts:
        jitted(*xs)
    assert counts.launches == 1 and not counts.synchronizations


@on_cuda
def test_second_derivatives_see_the_same_mask():
    def function(x):
        return F.dropout(x.sin(), 0.5).square()

    jitted, seen = thunder.jit(function, executors=["triton"]), []
    for run in (jitted, jitted, function):
        torch.manual_seed(0)
        x = torch.randn(64, device="cuda", requires_grad=True)
        (first,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        seen.append((first, torch.autograd.grad(first.sum(), x), torch.cuda.get_rng_state()))
    assert_same(*seen[1:])
    assert masks_in(thunder.last_traces(jitted)) == 1


@on_cuda
def test_whole_training_steps():
    def losses(wrap):
        torch.manual_seed(0)
        layers = [nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.2), nn.Linear(32, 16), nn.Dropout(0.1)]
        model = nn.Sequential(*layers).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step(torch.randn(24, 16, device="cuda")) for _ in range(5)], step

    (found, jitted), (expected, _) = losses(thunder.jit), losses(lambda step: step)
    assert_same(found, expected)
    assert thunder.cache_hits(jitted) >= 3 and masks_in(thunder.last_traces(jitted)) >= 2


@on_cuda
def test_torch_keeps_dropout_on_an_input_whose_address_may_change():
    jitted, x = thunder.jit(lambda x: F.dropout(x, 0.5) + 1), torch.randn(80, device="cuda")
    for start in (0, 0, 1, 2):
        torch.manual_seed(start)
        found = jitted(x[start : start + 64])
        torch.manual_seed(start)
        assert_same(found, F.dropout(x[start : start + 64], 0.5) + 1)
    assert thunder.cache_hits(jitted) == 3
    assert "depends on the address of x" in reason_of(jitted)


MOVED = {
    "written input": (lambda x: F.dropout(x.mul_(2), 0.5), {}),
    "written view": (
        lambda x: F.dropout((-x).view(-1)[1:33].mul_(2), 0.5),
        {"executors": ["torch"]},
    ),
    "input of a graph": (lambda x: F.dropout(x, 0.5).sin() @ x @ x.t(), {"cuda_graphs": True}),
}


@on_cuda
@pytest.mark.parametrize(("function", "options"), MOVED.values(), ids=MOVED)
def test_an_unaligned_operand_is_not_moved_from_under_torchs_dropout(function, options):
    jitted = thunder.jit(function, **options)
    for start in (0, 0, 0, 0, 0, 1, 2):
        seen = []
        for run in (jitted, function):
            torch.manual_seed(start)
            seen.append(run(torch.randn(300, device="cuda")[start : start + 256].view(16, 16)))
        assert_same(*seen, rtol=1e-4, atol=1e-4)
    assert thunder.cache_hits(jitted) == (0 if "executors" in options else 4)
    assert "may not be aligned" in str(thunder.explain(jitted))


@on_cuda
def test_torch_keeps_dropout_on_a_view_at_a_changing_position():
    def function(x, row):
        return F.dropout((-x)[row, :8], 0.5)

    jitted, x = thunder.jit(function), torch.randn(8, 9, device="cuda")
    for row in range(6):
        torch.manual_seed(row)
        found = jitted(x, row)
        torch.manual_seed(row)
        assert_same(found, function(x, row))
    assert thunder.cache_hits(jitted) >= 3
    assert "depends on the address" in reason_of(jitted)


@on_cuda
@pytest.mark.parametrize("mistake", ["width", "offset", "bound"])
def test_torch_keeps_dropout_if_it_draws_in_another_way(monkeypatch, mistake):
    advance = dropout._advance
    name, wrong = {
        "width": ("vector_width", lambda type, start: 2),
        "offset": ("_advance", lambda device, words: advance(device, words + 4)),
        "bound": ("_bound", lambda keep: 2**31),
    }[mistake]
    monkeypatch.setattr(dropout, name, wrong)
    jitted = agree(lambda x: F.dropout(-x, 0.5), (64,), executors=[TritonExecutor()])
    assert "draws the mask in another way" in reason_of(jitted)


@on_cuda
def test_torch_keeps_dropout_in_our_cuda_graphs():
    jitted = agree(lambda x: F.dropout(x, 0.5).abs(), (64,), backward=True, cuda_graphs=True)
    assert "inside a CUDA graph" in reason_of(jitted)


@on_cuda
def test_a_users_cuda_graph_draws_anew_on_each_replay():
    def function(x):
        return F.dropout(-x, 0.5) + 1

    jitted, x, seen = agree(function, (64,)), torch.randn(64, device="cuda"), []
    for run in (jitted, function):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = run(x)
        torch.manual_seed(0)
        seen.append([graph.replay() or result.clone() for _ in range(2)])
    assert_same(*seen)
    assert not torch.equal(*seen[0])
    assert "a CUDA graph was being captured" in str(thunder.explain(jitted))
    jitted(x)
    assert thunder.cache_hits(jitted) == 3
