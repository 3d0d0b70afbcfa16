"""nvFuser gets regions that only the dataflow ends."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_magic as thunder
from gpu import backends
from gpu.traces import Emitter
from gpu.workloads import adam_step
from support import agree, assert_same
from thunder_compiler.fusion import partition
from thunder_compiler.ir import Kernel, Op, TensorType, TorchCall, Trace, Value, checker, prims

CPU = torch.device("cpu")


@pytest.fixture(params=[n for n in backends.NAMES if n.startswith("nvfuser")] or [None])
def nvfuser(request):
    if request.param is None:
        pytest.skip("needs a backend of nvFuser's: see tests/gpu/gpu.mk")
    return backends.load(request.param)


def definitions(traces):
    ops = traces[-1].ops
    return [op for op in ops if isinstance(op.target, Kernel) and op.executor == "nvfuser"]


def calls_in(op):
    return {part.origin.name for part in op.parts}


def trained(nvfuser, function, *shapes):
    jitted = thunder.jit(function, executors=[nvfuser.executor], strict=True)
    for seed in range(2):
        seen = []
        for run in (jitted, function):
            torch.manual_seed(seed)
            xs = [torch.randn(s, device=nvfuser.device, requires_grad=True) for s in shapes]
            result = run(*xs)
            seen.append((result, torch.autograd.grad(result, xs, torch.randn_like(result))))
        assert_same(*seen, rtol=1e-4, atol=1e-3)
    assert thunder.cache_hits(jitted) == 1
    return jitted


def test_layer_norms_backward_is_one_definition(nvfuser):
    jitted = trained(nvfuser, lambda x, w, b: F.layer_norm(x, [768], w, b), (512, 768), 768, 768)
    (backward,) = definitions(thunder.last_backward_traces(jitted))
    assert len(backward.outputs) == 3 and backward.target.boundary == "the trace ends"


def test_a_bias_gradient_joins_the_region_before_the_products(nvfuser):
    def function(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias))

    jitted = trained(nvfuser, function, (256, 16), (128, 16), 128)
    (backward,) = definitions(thunder.last_backward_traces(jitted))
    assert calls_in(backward) >= {"gelu backward", "linear backward"}
    assert backward.target.boundary == "`linear backward` on torch needs it"


def test_parameters_that_share_a_number_are_updated_apart_and_in_place(nvfuser):
    function, make_inputs = adam_step(64)
    with torch.device(nvfuser.device):
        inputs = make_inputs()
    jitted = thunder.jit(function, executors=[nvfuser.executor], strict=True)
    jitted(*inputs)
    updates = [op for op in definitions(thunder.last_traces(jitted)) if "sqrt" in calls_in(op)]
    assert len(updates) == 4 and not any(op.outputs for op in updates)
    assert all(op.target.code().count("alias_input") == 3 for op in updates)


@pytest.mark.parametrize(
    ("link", "count"),
    [(lambda x: F.layer_norm(x, [8]), 3), (lambda x: x * x.cos(), 16), (lambda x: x + 1, 200)],
    ids=["norms", "diamonds", "straight"],
)
def test_a_long_chain_is_cut_between_calls(nvfuser, link, count):
    def function(x):
        for _ in range(count):
            x = link(x)
        return x

    options = {"calls": 2, "rtol": 1e-3, "atol": 1e-4, "executors": [nvfuser.executor]}
    jitted = agree(function, lambda: torch.randn(4, 8, device=nvfuser.device), **options)
    found = definitions(thunder.last_traces(jitted))
    assert len(found) == 2 and "too long to compile" in found[0].target.boundary
    assert len(found[0].outputs) == 1 or count == 16  # The cut may fall within a diamond.


def order_of(build, *shapes):
    """The steps of a trace built by hand: a foreign operation's name, or a region's names."""
    emit = Emitter("nvfuser")
    xs = [Value("x", TensorType.dense(s, torch.float32, CPU)) for s in shapes]

    def foreign(target, *args, like=None):
        result = like and Value("foreign", like.type)
        emit.ops.append(Op(target, args, {}, result, executor="other"))
        return result

    results = tuple(build(emit, foreign, *xs))
    trace = Trace("case", tuple(xs), tuple(emit.ops), results)
    fused = partition.fuse_whole(trace, "nvfuser", lambda region: Kernel("kernel", print))
    checker.check(fused)
    return [[part.name for part in op.parts] or op.name for op in fused.ops]


LARGE = (256, 256)
COPY = torch.ops.aten.clone.default


def test_a_region_passes_foreign_operations_but_makes_no_cycle():
    def build(emit, foreign, x):
        a = emit.sin(x)
        b = emit.add(a, foreign(COPY, x, like=x))
        return [emit.mul(b, foreign(COPY, b, like=x))]

    assert order_of(build, LARGE) == ["clone", ["sin", "add"], "clone", ["mul"]]


def test_a_region_does_not_wait_while_it_holds_more_than_it_makes():
    def build(emit, foreign, x):
        first = emit.sum(foreign(COPY, x, like=x), (1,))
        return [emit.add(first, emit.sum(foreign(COPY, x, like=x), (1,)))]

    assert order_of(build, LARGE) == ["clone", ["sum"], "clone", ["sum", "add"]]
    assert order_of(build, (8, 8)) == ["clone", "clone", ["sum", "sum", "add"]]


@pytest.mark.parametrize(
    "target", [TorchCall("effect", "", print), prims.write], ids=["call", "write"]
)
def test_nothing_moves_across_an_effect_that_concerns_it(target):
    def build(emit, foreign, x, y):
        before = emit.sin(x)
        foreign(target, x, y)
        return [before, emit.sum(x, (0, 1))]

    assert order_of(build, LARGE, LARGE) == [["sin"], target.name, ["sum"]]


def test_a_read_after_a_write_is_in_a_later_region():
    def build(emit, foreign, x):
        emit.write(x, emit.sin(x))
        return [emit.sum(x, (0, 1))]

    assert order_of(build, LARGE) == [["sin", "write"], ["sum"]]


def test_each_region_makes_its_own_constants():
    def build(emit, foreign, x):
        ones = emit.full(LARGE, 1.0, torch.float32, CPU)
        return [emit.mul(foreign(COPY, emit.add(x, ones), like=x), ones)]

    assert order_of(build, LARGE) == [["full", "add"], "clone", ["full", "mul"]]


@backends.needs("triton")
def test_a_training_step_that_nvfuser_and_triton_share():
    """Triton gets the assertions, the masks and the optimizer."""
    first = backends.load("nvfuser" if "nvfuser" in backends.NAMES else "nvfuser-meaning")

    def train(wrap):
        torch.manual_seed(0)
        layers = [nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(16)]
        model = nn.Sequential(nn.Embedding(20, 16), *layers, nn.Linear(16, 20)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)

        @wrap
        def step(tokens):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(tokens), tokens)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        return step, [step(torch.randint(20, (32,), device="cuda")) for _ in range(5)]

    jitted, found = train(lambda f: thunder.jit(f, executors=[first.executor, "triton"]))
    assert_same(found, train(lambda f: f)[1], rtol=1e-4, atol=1e-5)
    assert thunder.cache_hits(jitted) >= 3
    taken = {(claim.op, claim.executor) for claim in thunder.claims(jitted)}
    assert {("layer_norm", "nvfuser"), ("dropout", "nvfuser"), ("dropout", "triton")} <= taken
    assert {("embedding", "triton"), ("_foreach_addcdiv_", "triton")} <= taken
