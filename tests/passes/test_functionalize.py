"""In-place operations: their results, and that they cost no more copies than in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import thunder_magic as thunder
from scenarios import scenario
from support import agree, assert_same, stage
from thunder_compiler.ir import effects, prims

pytestmark = pytest.mark.parametrize("executor", ["torch", "llvm"])


def randn(*shapes):
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def allocated(fn, *args):
    """The bytes that a call allocates."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        fn(*args)
    return sum(max(event.self_cpu_memory_usage, 0) for event in recording.events())


def test_writes_come_last(executor):
    def fn(a, b):
        a[1].mul_(2)
        b.t().add_(a.t())
        return a.sum() + b.sum()

    trace = stage(agree(fn, randn((3, 4), (3, 4)), executors=[executor]), "functionalize")
    writing = [op.target for op in trace.ops if effects.is_writing(op)]
    assert writing == [op.target for op in trace.ops[-3:]]
    assert writing == [prims.write, prims.write, prims.advance_versions]


def test_every_stage_can_run(executor):
    def fn(a, index):
        a[1:].t().index_fill_(0, index, 3.0)
        a.unbind(1)[2].add_(1)
        torch.sort(a * 1, 0, out=(a, torch.empty(4, 3, dtype=torch.int64)))
        return a.mul_(2) + 1

    def inputs():
        torch.manual_seed(1)
        return torch.randn(4, 3), torch.tensor([1])

    for trace in thunder.last_traces(agree(fn, inputs, executors=[executor])):
        ours, theirs = inputs(), inputs()
        assert_same((*trace.to_function()(*ours), *ours), (fn(*theirs), *theirs))


def test_swap(executor):
    def fn(a, b):
        old = a.clone()
        a.copy_(b.t())
        b.copy_(old.t())

    agree(fn, randn((40, 40), (40, 40)), executors=[executor])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_operands_are_promoted_before_the_result_is_cast(executor, dtype):
    def fn(a, b, out, whole):
        torch.div(whole, 3, out=out)
        return a.mul_(b), whole.lt_(b), torch.mul(b, b, out=torch.empty(9, dtype=torch.float64))

    def inputs():
        a, out = torch.randn(2, 9).to(dtype).unbind()
        return a.clone(), torch.randn(9), out.clone(), torch.randint(-3, 3, (9,))

    agree(fn, inputs, executors=[executor], rtol=0, atol=0)


FOREACH = {
    "add": lambda xs, ys: torch._foreach_add_(xs, ys, alpha=0.5),
    "numbers": lambda xs, ys: torch._foreach_mul_(xs, [2.0, 3]),
    "tensor": lambda xs, ys: torch._foreach_div_(xs, ys[1].sum()),
    "addcdiv": lambda xs, ys: torch._foreach_addcdiv_(xs, ys, ys, [0.5, 2.0]),
    "lerp": lambda xs, ys: torch._foreach_lerp_(xs, ys, 0.25),
    "maximum": lambda xs, ys: torch._foreach_maximum_(xs, ys),
    "pow": lambda xs, ys: (torch._foreach_pow(2.0, xs), torch._foreach_pow_(ys, 2)),
    "unary": lambda xs, ys: (torch._foreach_exp(xs), torch._foreach_zero_(ys)),
    "norm": lambda xs, ys: (torch._foreach_norm(xs), torch._foreach_max(ys)),
    "copy": lambda xs, ys: torch._foreach_copy_(xs, ys),
}


@pytest.mark.parametrize("name", FOREACH)
def test_foreach_is_split_only_to_be_fused(executor, name):
    make = randn((3, 5), (7,))
    jitted = agree(FOREACH[name], lambda: (list(make()), list(make())), executors=[executor])
    whole = [op for op in stage(jitted, "functionalize").ops if "foreach" in op.name]
    assert bool(whole) == (executor == "torch")


def test_equal_tensors_that_one_operator_writes_stay_apart(executor):
    def fn(x, y):
        sums = [torch.zeros_like(x), torch.zeros_like(x)]
        torch._foreach_add_(sums, [x, y])
        return sums[0] - 2 * sums[1]

    agree(fn, randn((7,), (7,)), executors=[executor])


def test_fused_optimizer_operator(executor):
    def step(p, g, m, v, count):
        count += 1
        options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
        state = ([x[:5], x[5:]] for x in (p, g, m, v))
        torch._fused_adamw_(*state, [], [count, count], **options, amsgrad=False, maximize=False)

    agree(
        step, lambda: (*torch.rand(4, 12).clone().unbind(), torch.zeros(())), executors=[executor]
    )


def test_batch_norm_statistics(executor):
    def fn(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True).relu_()

    agree(fn, lambda: (torch.randn(4, 3, 5), torch.randn(3), torch.rand(3)), executors=[executor])


def test_random_writes_draw_eagers_numbers(executor):
    def fn(a):
        a[:, ::2].normal_()
        a.t()[1].bernoulli_(0.5)
        torch.empty(3).uniform_()
        return torch.empty(20, 30).t().exponential_()

    agree(fn, randn((20, 30)), executors=[executor], rtol=0, atol=0)


@torch.library.custom_op("thunder_tests::rotate", mutates_args=["a", "b"])
def rotate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a.add_(b)
    b.mul_(a)
    return a - b


def test_custom_operator_that_writes(executor):
    def fn(x, y):
        return rotate(x[0], x[1]) + rotate(y, x[2]) + x.sum(0)

    agree(fn, randn((3, 4), (4,)), executors=[executor])


def assign(cache, new, index):
    cache[1, :, 3:4] = new


def put(cache, new, index):
    cache[1][:, index] = new


def accumulate(cache, new, index):
    cache[1].index_add_(1, index, new)


def scatter(cache, new, index):
    cache[1].scatter_(1, index.expand(new.shape), new)


def cache_inputs(position=3):
    return torch.randn(2, 4, 512, 8), torch.randn(4, 1, 8), torch.tensor([position])


@pytest.mark.parametrize("store", [assign, put, accumulate, scatter])
def test_small_write_copies_nothing_large(executor, store):
    def fn(cache, new, index):
        store(cache, new * 2, index)
        store(cache, new + cache[1, :, 3:4], index)
        return cache[1, :, :6].softmax(1)[:, index]

    jitted = agree(fn, cache_inputs, executors=[executor])
    inputs = cache_inputs()
    assert allocated(jitted, *inputs) < inputs[0].nbytes / 10


@pytest.mark.parametrize("store", [assign, put, accumulate, scatter])
def test_early_write_is_undone_when_the_call_fails(executor, store):
    def fn(cache, new, index):
        before = cache[1].sum()
        store(cache, new + before, index)
        return cache[1, :, :6][:, index]

    jitted = agree(fn, cache_inputs, executors=[executor], rtol=1e-3, atol=1e-3)
    ours = cache_inputs(position=9)
    theirs = [x.clone() for x in ours]
    for run, inputs in ((jitted, ours), (fn, theirs)):
        with pytest.raises(IndexError):
            run(*inputs)
    assert_same(ours[0], theirs[0], rtol=0, atol=0)


def test_loop_of_assignments_fills_one_buffer(executor):
    def fn(x):
        out = torch.empty(40, 500)
        out[0] = x
        for i in range(1, 40):
            out[i] = out[i - 1].sin() + x
        return out

    jitted = agree(fn, randn((500,)), executors=[executor], rtol=1e-4, atol=1e-4)
    assert allocated(jitted, torch.randn(500)) < 4 * 40 * 500 * 4


def test_old_contents_stay_for_a_later_reader(executor):
    def fn(a):
        base = a * 2
        old = base.clone()
        base[0] = 1
        a[1] = base[0]
        return old.t() @ base, a[1]

    agree(fn, randn((16, 16)), executors=[executor], rtol=1e-4, atol=1e-4)


def test_input_that_overlaps_itself_is_written_eagerly(executor):
    jitted = thunder.jit(lambda a: a[0].add_(1).sum() + a.sum(), executors=[executor])
    for _ in range(3):
        base = torch.ones(3)
        assert jitted(base.expand(2, 3)) == 18
        assert base.tolist() == [2, 2, 2]
    assert "its elements share memory" in thunder.explain(jitted)


def test_a_product_that_reads_its_own_result(executor):
    def run(jit):
        fn = jit(lambda x, y: x.addmm_(y, x), executors=[executor])
        for _ in range(3):
            yield fn(torch.randn(3, 4), torch.randn(3, 3))

    scenario(falls_back="reads elements that it also writes")(run)()


def test_a_scan_into_its_own_operand(executor):
    agree(lambda x: torch.cumsum(x, 0, out=x), randn((3, 4)), executors=[executor])
