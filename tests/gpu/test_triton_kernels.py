"""Each form of Triton kernel against eager, with the launches that it takes."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F

import thunder_magic as thunder
from gpu import backends, simulated
from support import agree, stage
from thunder_compiler.executors import triton
from thunder_compiler.executors.triton import tiling

pytestmark = backends.needs("triton")
only_simulated = backends.needs("triton-simulated")
INF = math.inf
FLOAT32_NEAR_100 = {"rtol": 1e-6, "atol": 1e-5, "equal_nan": True}


@pytest.fixture
def programs(monkeypatch):
    """The programs that are generated during the test."""
    made = []

    class Noted(triton.Program):
        def __init__(self, region, *args):
            super().__init__(region, *args)
            made.append(self)

    check(torch.neg, lambda: randn(2))  # The executor's trial kernel is not among them.
    monkeypatch.setattr(triton, "Program", Noted)
    return made


def sources(programs):
    return [launch.kernel.functions for program in programs for launch in program.launches]


def check(function, make_inputs, **tolerances):
    """The comparison with eager is the test's own, so the kernels' first run makes none."""
    options = {"executors": ["triton"], "check_kernels": False, "calls": 2}
    return agree(function, make_inputs, **options, **tolerances)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def classes(count, *shape):
    return torch.randint(count, shape, device="cuda")


ODD = {
    "a ragged total": (lambda x, y: x * 2 + y, (5003,), (5003,)),
    "a ragged total with a bias": (lambda x, y: x + y, (71, 71), (71,)),
    "an odd start": (lambda x, y: x[3:] * y[3:], (5003,), (5003,)),
    "a value for each row": (lambda x, y: x * y, (5, 1027), (5, 1)),
    "a value for each short row": (lambda x, y: x * y, (3, 5, 196), (5, 1)),
    "held rows": (lambda x, y: (x + y).softmax(-1), (37, 197), (197,)),
    "one more than a block": (lambda x, y: (x * y).log_softmax(-1), (9, 1025), (9, 1)),
    "padded rows": (lambda x, y: (x[:, :301] + y).amax(-1), (9, 304), (301,)),
    "shifted rows": (lambda x, y: (x[:, 1:] * y).sum(-1), (9, 304), (303,)),
    "looped rows": (lambda x, y: (x + y).log_softmax(-1), (9, 20_001), (20_001,)),
    "positions": (lambda x, y: (x + y).argmax(-1), (9, 20_001), (9, 1)),
    "held, in place": (lambda x, y: x.sub_(x.amax(-1, True)).mul_(y), (9, 333), (333,)),
    "looped, in place": (lambda x, y: x.sub_(x.amax(-1, True)).mul_(y), (9, 20_001), (9, 1)),
}


@pytest.mark.parametrize("case", ODD)
def test_odd_lengths(case, programs):
    function, *shapes = ODD[case]
    dtype = (torch.bfloat16, torch.float32)[list(ODD).index(case) % 2]
    check(function, lambda: tuple(randn(*shape, dtype=dtype) for shape in shapes))
    (source,) = sources(programs)
    assert ("ends" in source) == (case != "a value for each short row")


def awkward_rows(length):
    """Infinities and NaN at both ends and in the middle, and long runs that are masked."""
    x = randn(12, length) * 8
    x[0], x[1, : length // 2], x[2, 1:], x[3, :-1] = -INF, -INF, -INF, -INF
    x[4, 0], x[5, length // 3], x[6, -1], x[7, length // 3] = INF, INF, math.nan, math.nan
    x[8], x[9] = x[8].sort().values * 1e3, x[9] - 1e4
    x[10, 100], x[10, 5000] = INF, math.nan
    return x


STATISTICS = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "by hand": lambda x: (top := x.amax(-1, True), (x - top).exp().sum(-1)),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_long_rows_are_read_once_for_their_statistics(name, programs):
    length = 16_640 if name == "log_softmax" else 16_411
    check(STATISTICS[name], lambda: awkward_rows(length))
    (source,) = sources(programs)
    assert source.count("for step") == 1 + name.endswith("softmax")


@pytest.mark.parametrize(
    ("name", "rows"), [("logsumexp", [0, 2, 4]), ("logsumexp", [6, 8]), ("log_softmax", [1, 5])]
)
def test_few_long_rows_are_read_once_for_their_statistics(name, rows, programs):
    check(STATISTICS[name], lambda: awkward_rows(131_075 // (1 + (name == "log_softmax")))[rows])
    assert len(sources(programs)) == 2 + (name == "log_softmax")


def test_softmax_down_long_columns(programs):
    check(lambda x: x.log_softmax(0), lambda: awkward_rows(20_001).t().contiguous())
    assert len(sources(programs)) == 3


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_statistics_take_one_read(layout, programs):
    def function(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True).relu(), mean, variance

    fast = thunder.jit(function, executors=["triton"], check_kernels=False)
    for _ in range(2):
        x = randn(14, 4, 56, 56) + 100
        x[0, 0] += 50  # The means of the chunks differ.
        x[:, 1] = 0.1
        x[3, 2, 5, 5] = INF
        inputs = x.contiguous(memory_format=layout), randn(4), randn(4).abs()
        exact = function(*(each.double() for each in inputs))
        found = fast(*inputs)
    torch.testing.assert_close([each.double() for each in found], exact, **FLOAT32_NEAR_100)
    assert thunder.cache_hits(fast) == 1 and len(sources(programs)) == 3


def gradients(function):
    def step(grad, *inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*inputs), inputs, grad)

    return step


NORMS = {
    "layer": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "rms": lambda x, weight, bias: F.rms_norm(x, weight.shape, weight) + bias,
    "rms by hand": lambda x, w, bias: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt() * w + bias,
}


@pytest.mark.parametrize("shape", [(3, 67, 200), (66, 1024), (6, 32)], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_a_norms_backward_takes_two_launches(name, shape, programs):
    fast = thunder.jit(NORMS[name], executors=["triton"], check_kernels=False)
    for _ in range(2):
        inputs = [randn(*size).requires_grad_() for size in (shape, shape[-1:], shape[-1:])]
        grad = randn(*shape)
        found, expected = (
            torch.autograd.grad(run(*inputs), inputs, grad) for run in (fast, NORMS[name])
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)  # sums of 200 terms
    _, *backward = sources(programs)
    assert thunder.cache_hits(fast) == 1 and 1 <= len(backward) <= 2
    assert "atomic" not in "".join(backward)
    if shape[0] != 6:
        assert "for turn" in backward[0]
        assert sum(x.numel for x in programs[-1].allocations) < 1.6 * grad.numel()


LOOKUPS = {
    "embedding": lambda table, index: F.embedding(index, table) * 2,
    "embedding and norm": lambda table, index: F.layer_norm(F.embedding(index, table), [24]),
    "index": lambda table, index: table[index].sin(),
    "index_select": lambda table, index: table.index_select(0, index).sin(),
    "gather": lambda table, index: table.gather(1, index[:, None]).sin(),
    "nll_loss": lambda table, index: F.nll_loss(table, index),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_check_rides_in_the_kernel_that_uses_the_index(name, programs):
    check(LOOKUPS[name], lambda: (randn(24, 24), classes(24, 24)))
    (source,) = sources(programs)
    assert "tl.device_assert" in source and "kernel_part" not in source


@only_simulated
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_bad_index_asserts_and_stays_in_bounds(name):
    fast = check(LOOKUPS[name], lambda: (randn(24, 24), classes(24, 24)))
    for bad in (24, -25, 1 << 40):
        table, index = randn(24, 24), classes(24, 24)
        index[-1] = bad
        with simulated.counting() as counts:
            fast(table, index)
        assert counts.kernels == 1 and not counts.synchronizations
        assert simulated.take_assertions() and not simulated.take_faults()


@only_simulated
def test_a_check_stays_when_its_result_is_not_used():
    fast = check(lambda x, index: (x[index], x.t())[1], lambda: (randn(5, 3), classes(5, 4)))
    fast(randn(5, 3), classes(5, 4) + 5)
    assert simulated.take_assertions()


def test_a_number_out_of_range_raises_as_in_eager():
    fast = thunder.jit(lambda x, number: x.masked_fill(x > 0, number) * 2, executors=["triton"])
    x = randn(8, dtype=torch.float16)
    for number in (1.5, 2.5, 3.5, 4.5):
        torch.testing.assert_close(fast(x, number), x.masked_fill(x > 0, number) * 2)
    assert thunder.cache_hits(fast)
    with pytest.raises(RuntimeError, match="overflow"):
        fast(x, 1e6)


def loss_of(logits, target, autocast):
    with torch.autocast("cuda", logits.dtype, enabled=autocast is True):
        return F.cross_entropy(logits.float() if autocast == "upcast" else logits, target)


@pytest.mark.parametrize(
    ("dtype", "count", "autocast", "whole_step"),
    [
        (torch.bfloat16, 17_001, True, True),
        (torch.float16, 17_001, False, False),
        (torch.bfloat16, 601, False, True),
        (torch.float16, 601, "upcast", True),
        (torch.float16, 601, True, False),
        (torch.bfloat16, 601, "upcast", False),
    ],
)
def test_cross_entropy_keeps_only_the_logits(dtype, count, autocast, whole_step, programs):
    def forward(x, weight, target):
        return loss_of(x @ weight, target, autocast)

    def step(x, weight, target, forward=forward):
        loss = forward(x, weight, target)
        return loss.detach(), *torch.autograd.grad(loss * 64, x)

    fast = thunder.jit(step if whole_step else forward, executors=["triton"], check_kernels=False)
    for _ in range(2):
        inputs = randn(4, 8, dtype=dtype).requires_grad_(), randn(8, count, dtype=dtype)
        target = classes(count, 4)
        target[3] = -100
        found = fast(*inputs, target) if whole_step else step(*inputs, target, fast)
        unit = 2 * torch.finfo(dtype).eps
        for ours, theirs in zip(found, step(*inputs, target), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=unit * theirs.abs().max().item())
    assert thunder.cache_hits(fast) == 1
    large = [x for program in programs for x in program.allocations if x.numel >= count]
    assert [(x.shape, x.dtype) for x in large] == [((4, count), dtype)]  # the gradient
    assert len(sources(programs)) <= 3
    assert "".join(sources(programs)).count("for step") == (count > 16_384)


@pytest.mark.parametrize(
    "options",
    [{"reduction": "none"}, {"label_smoothing": 0.1}, {"ignore_index": 2, "reduction": "sum"}],
    ids=str,
)
def test_weighted_cross_entropy_of_images(options):
    def step(logits, target, weight):
        logits = logits.detach().requires_grad_()
        loss = F.cross_entropy(logits, target, weight, **options)
        return loss.detach(), torch.autograd.grad(loss.square().mean(), logits)

    check(step, lambda: (randn(2, 5, 3, 4), classes(5, 2, 3, 4), randn(5).abs()))


def test_a_residual_block_is_not_computed_twice(programs):
    def block(x, scale, up, up_bias, down, down_bias):
        hidden = F.gelu(F.linear(F.layer_norm(x, scale.shape, scale), up, up_bias))
        return x + F.linear(hidden, down, down_bias)

    def model(x, *weights):
        return block(block(block(x, *weights[:5]), *weights[5:10]), *weights[10:])

    shapes = [(64, 64)] * 2 + [(64,), (128, 64), (128,), (64, 128), (64,)] * 3
    inputs = lambda: tuple(randn(*shape, dtype=torch.float64) / 8 for shape in shapes)  # noqa: E731
    check(gradients(model), inputs)
    text = "".join(sources(programs))
    assert text.count("libdevice.erf") == 3 * 2 and text.count("for turn") == 3
    # A block has its norm and its activation each way, and then the norm's partial sums.
    assert len(sources(programs)) == 3 * 5


@pytest.mark.parametrize("pool", [lambda x: F.max_pool2d(x, 2), lambda x: x.amax(-1)])
def test_what_is_compared_with_its_maximum_is_not_computed_again(pool):
    def forward(x, weight):
        return pool(F.layer_norm(x @ weight, [8], weight[0], weight[1]).relu()) @ weight[:4]

    def step(x, weight):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(forward(x, weight).sum(), x)

    fast = check(step, lambda: (randn(2, 3, 4, 8), randn(8, 8) / 4))
    leaves = [leaf for op in stage(fast, "save or recompute").ops for leaf in op.leaves()]
    assert sum(op.name == "fma" for op in leaves) == 1


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_half_to_float(name, programs):
    step = gradients(lambda x: getattr(x, name)(-1, dtype=torch.float32))
    fast = check(step, lambda: (randn(6, 50), randn(6, 50, dtype=torch.float16)))
    assert len(sources(programs)) == 1
    assert all(x.executor == "triton" for x in thunder.claims(fast) if "softmax" in x.op)


STEPS = [
    lambda x, y, axes: x + y,
    lambda x, y, axes: x * y[-1],
    lambda x, y, axes: x * y[..., :1],
    lambda x, y, axes: x + y.flip(-1),
    lambda x, y, axes: x - x.amax(axes, True),
    lambda x, y, axes: x - (x * y).mean(axes, True),
    lambda x, y, axes: x.log_softmax(axes[-1]),
    lambda x, y, axes: x - x.logsumexp(axes, True),
    lambda x, y, axes: x * (x.var(axes, correction=0, keepdim=True) + 1).rsqrt(),
    lambda x, y, axes: F.layer_norm(x, x.shape[-1:]),
    lambda x, y, axes: y.add_(x),
    lambda x, y, axes: x + y.sub_(y.mean(axes, True)),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("THUNDER_MAGIC_EXAMPLES", "6"))))
def test_generated_programs_under_small_tiles(seed, monkeypatch):
    """With all limits divided, small tensors meet every form of kernel, and mix them."""
    for name in "LONGEST_HELD_ROW ROW_STEP TILE SHORTEST_PEELED_RUN SHORTEST_PEELED_ROW".split():
        monkeypatch.setattr(tiling, f"_{name}", getattr(tiling, f"_{name}") // 16)
    monkeypatch.setattr(tiling, "_SMALL", 2048)
    monkeypatch.setattr(tiling, "_UNCACHED", 8192)
    choose = random.Random(seed).choice
    shape = choose(
        [(3, 4099), (2, 8192), (70, 77), (3, 23, 128), (9, 1301), (1500, 7), (5, 3, 700)]
    )
    all_axes = [(-1,), (-1,), (0,), (0, len(shape) - 1)]
    steps = [(choose(STEPS), choose(all_axes)) for _ in range(choose([1, 2, 3, 4]))]
    start, summed = choose([0, 0, 1, 4]), choose([None, (0,), tuple(range(len(shape) - 1))])

    def function(x, y):
        x = x[..., start:]
        for step, axes in steps:
            x = step(x, y, axes)
        return x * 2, summed and (x * y).sum(summed)

    def inputs():
        wider = (*shape[:-1], shape[-1] + start)
        return randn(*wider, dtype=torch.float64), randn(*shape, dtype=torch.float64)

    check(function, inputs)
