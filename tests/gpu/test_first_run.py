"""What happens when a generated kernel is wrong, or does not build. No GPU is needed."""

import contextlib
import os
import re
import runpy

import pytest
import torch

import thunder_magic as thunder
from gpu import backends, simulated
from gpu.workloads import WORKLOADS
from thunder_compiler.errors import ThunderWarning
from thunder_compiler.executors.gpu import pieces, reference, reproducer, trial
from thunder_compiler.executors.gpu.executor import Generated, GpuExecutor


class Faulty(GpuExecutor):
    """Its kernels are torch's primitives, whose results then pass through `spoil`."""

    name = "faulty"

    def __init__(self, spoil=lambda results, args: results, builds=True, works=True):
        super().__init__()
        self.spoil, self.builds, self.works, self.calls = spoil, builds, works, 0

    def unfit(self, device):
        return None

    def generate(self, region, trace):
        is_trial = [x.tensor.shape for x in trace.inputs if x.is_tensor] == [(8,)]

        def run(*args):
            self.calls += not is_trial
            results = reference.run(trace, *args)
            return results if is_trial else self.spoil(results, args)

        def build():
            if not (self.works if is_trial else self.builds):
                raise RuntimeError("ptxas is missing")
            return run

        code = f"import torch\n{reproducer.standalone(trace, 'right')}\n"
        code += "def run(*args):\n    return [x + 1 for x in right(*args)]\n"
        return Generated(lambda: code, build)


def step(x, total):
    total += x
    return x * 2 + total


def call_beside_eager(jitted, function=step, calls=4):
    ours, theirs = torch.zeros(40), torch.zeros(40)
    for _ in range(calls):
        x = torch.randn(40)
        torch.testing.assert_close(jitted(x, ours), function(x, theirs))
        torch.testing.assert_close(ours, theirs)
    assert thunder.cache_hits(jitted) == calls - 1


def one_element_off(results, args):
    results[0][7] += 0.01
    return results


def wrong_update(results, args):
    for arg in args:
        arg.data.mul_(1.01) if arg._version else None
    return results


def not_a_number(results, args):
    return (results[0] * torch.nan,)


def refused(results, args):
    raise RuntimeError("too many resources requested for launch")


def test_a_right_kernel_runs_once_per_call():
    executor = Faulty()
    call_beside_eager(thunder.jit(step, executors=[executor]))
    assert executor.calls == 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (one_element_off, "1 of the 40 elements of its result 0 differ"),
        (wrong_update, "elements of its result 1 differ"),
        (not_a_number, "the first being nan"),
        (refused, "too many resources"),
    ],
)
def test_a_wrong_kernel_is_replaced(spoil, message):
    executor = Faulty(spoil)
    jitted = thunder.jit(step, executors=[executor])
    with pytest.warns(ThunderWarning, match=message) as caught:
        call_beside_eager(jitted)
    assert len(caught) == 1 and executor.calls == 1
    assert "total" in str(caught[0].message)  # the user's line
    (code,) = {claim.code() for claim in thunder.claims(jitted) if claim.fusion}
    assert code.startswith("# torch runs in place of this")


def test_the_reproducer_runs_and_shows_the_fault():
    with pytest.warns(ThunderWarning) as caught:
        call_beside_eager(thunder.jit(step, executors=[Faulty(one_element_off)]))
    (path,) = re.findall(r"run (\S+reproducer\.py)", str(caught[0].message))
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(path, run_name="__main__")


def test_the_comparison_can_be_turned_off():
    jitted = thunder.jit(step, executors=[Faulty(not_a_number)], check_kernels=False)
    results = [jitted(torch.ones(40), torch.ones(40)) for _ in range(2)]
    assert results[1].isnan().all()


def test_a_kernel_that_does_not_build_is_replaced():
    jitted = thunder.jit(step, executors=[Faulty(builds=False)])
    with pytest.warns(ThunderWarning, match="ptxas is missing.*reproducer.py"):
        call_beside_eager(jitted)
    for claim in thunder.claims(jitted):
        assert claim.executor == "torch" and "ptxas is missing" in claim.declined["faulty"]


def test_a_broken_installation_leaves_whole_calls_to_torch():
    jitted = thunder.jit(lambda x, y: x.softmax(0), executors=[Faulty(works=False)])
    with pytest.warns(ThunderWarning, match="'faulty' is not used") as caught:
        call_beside_eager(jitted, lambda x, y: x.softmax(0))
    assert len(caught) == 1
    (claim,) = thunder.claims(jitted)
    assert (claim.op, claim.executor) == ("softmax", "torch")


def test_a_kernel_that_fails_later_is_replaced():
    def function(x, y):
        return x * 2 + y

    executor = Faulty(lambda results, args: refused(0, 0) if executor.calls == 2 else results)
    with pytest.warns(ThunderWarning, match="too many resources"):
        call_beside_eager(thunder.jit(function, executors=[executor]), function)
    assert executor.calls == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rows", [1, 50])
def test_another_order_of_summation_is_no_fault(dtype, rows):
    """The exact result is zero, so all that either side gives is rounding error."""

    def function(x):
        return (x - x.mean(1, keepdim=True)).sum(1)

    executor = Faulty(lambda results, args: (function(args[0].flip(1)).view_as(results[0]),))
    for _ in range(10):
        jitted = thunder.jit(function, executors=[executor])
        for _ in range(2):
            jitted(torch.randn(rows, 3000, dtype=dtype))
    assert executor.calls == 10


@pytest.mark.parametrize(("gap", "is_fault"), [(1e-7, False), (1e-3, True)])
def test_a_near_tie_may_go_either_way_before_a_sum(gap, is_fault):
    """The gradient of a ReLU meets this where it computes the ReLU's input again."""

    def function(x, grad):
        return grad.where(x > 0, 0).sum(1)

    x, grad = torch.randn(4, 500), torch.rand(4, 500) + 1
    x[2, 7] = gap
    executor = Faulty(lambda results, _: (function(x - 2 * gap, grad).view_as(results[0]),))
    jitted = thunder.jit(function, executors=[executor])
    with pytest.warns(ThunderWarning, match="differ") if is_fault else contextlib.nullcontext():
        for _ in range(3):
            jitted(x, grad)
    assert executor.calls == (1 if is_fault else 2)


def test_a_sum_that_misses_one_element_is_a_fault():
    executor = Faulty(lambda results, args: (args[0][:, :-1].sum(1).view_as(results[0]),))
    jitted = thunder.jit(lambda x: x.sum(1), executors=[executor])
    with pytest.warns(ThunderWarning, match="differ from torch's"):
        for _ in range(2):
            jitted(torch.randn(4, 20_000))


def test_an_index_check_that_must_raise_stays_with_torch():
    jitted = thunder.jit(lambda w, i: torch.embedding(w, i) * 2, executors=[Faulty()])
    jitted(torch.randn(5, 3), torch.tensor([1, 4]))
    lookup, *rest = thunder.claims(jitted)
    assert lookup.executor == "torch" and "raise on the host" in lookup.declined["faulty"]
    assert {claim.executor for claim in rest} == {"faulty"}


@pytest.fixture
def small_pieces(monkeypatch):
    """The number of pieces that each result has been compared in."""
    counts, of = [], pieces.Pieces.of

    def counting(self, value):
        found = list(of(self, value))
        counts.append(len(found))
        return found

    monkeypatch.setattr(trial, "_LEAST_ROOM", 24)
    monkeypatch.setattr(
        trial, "_in_use", lambda results: max([0, *(x.nbytes for x in results)]) * 8
    )
    monkeypatch.setattr(pieces.Pieces, "of", counting)
    return counts


def test_pieces_agree_with_the_whole_on_generated_programs(small_pieces):
    given = pytest.importorskip("hypothesis").given
    from programs import check, programs, seeded

    @seeded(int(os.environ.get("THUNDER_MAGIC_EXAMPLES", 60)))
    @given(programs())
    def run(program):
        check(program, [Faulty()])

    run()
    assert sum(count > 1 for count in small_pieces) >= 20


@pytest.mark.parametrize("position", [0, 333, 1199])
def test_one_wrong_element_is_found_in_any_piece(small_pieces, position):
    def function(x, y):
        return torch.cat([x.softmax(0), (y - y.mean()).t()], 1) * 2

    def spoil(results, args):
        results[0].view(-1)[position] += 0.01
        return results

    jitted = thunder.jit(function, executors=[Faulty(spoil)])
    with pytest.warns(ThunderWarning, match="1 of the 1200 elements"):
        for _ in range(2):
            x, y = torch.randn(30, 25), torch.randn(15, 30)
            torch.testing.assert_close(jitted(x, y), function(x, y))
    assert max(small_pieces) > 4


@backends.needs("triton-simulated")
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.__name__)
def test_the_comparison_takes_little_memory(workload):
    function, make_inputs = workload(64)
    jitted, peaks = thunder.jit(function, strict=True), []
    for each in (function, jitted, jitted, jitted):
        with torch.device("cuda"):
            inputs = make_inputs()
        with simulated.counting() as count:
            each(*inputs)
        peaks.append(count.peak)
    eager, _, checked, warm = peaks
    assert thunder.cache_hits(jitted) == 2
    assert warm <= eager and checked <= 1.3 * eager + trial._LEAST_ROOM


@backends.needs("triton-simulated")
def test_a_kernel_runs_unchecked_if_memory_allows_no_more():
    jitted, x = thunder.jit(lambda x: x.mul_(2) + 1), torch.ones(4096, device="cuda")
    jitted(x)
    with simulated.memory_limit(torch.cuda.memory_allocated() + x.nbytes):
        with pytest.warns(ThunderWarning, match="for want of memory"):
            found = jitted(x)
    assert found.eq(5).all() and x.eq(4).all() and thunder.cache_hits(jitted) == 1


@backends.needs("triton-simulated")
def test_other_rounding_trips_no_assertion():
    """A probability next to zero is a near tie of the check that it is one."""

    def function(p, target, table):
        table[0] += torch.nn.functional.binary_cross_entropy(p, target, reduction="none")
        return table * 2

    def traced(p, target):
        return function(p, target, p.repeat(2, 1))

    p, target = torch.rand(40, device="cuda"), torch.rand(40, device="cuda")
    p[3] = 1e-12
    executor = Faulty(lambda results, _: (results[0] + 1,))
    jitted = thunder.jit(traced, executors=[executor])
    with pytest.warns(ThunderWarning, match="differ from torch's"):
        for _ in range(2):
            torch.testing.assert_close(jitted(p, target), traced(p, target))
    assert not simulated.take_assertions()


def test_a_device_side_assertion_is_no_fault_of_a_trusted_kernel():
    def spoil(results, args):
        if executor.calls == 2:
            raise RuntimeError("cuLaunchKernelEx failed: device-side assert triggered (710)")
        return results

    executor = Faulty(spoil)
    jitted, x = thunder.jit(lambda x: x * 2, executors=[executor]), torch.ones(40)
    for _ in range(2):
        jitted(x)
    (kernel,) = (op.target.fn for op in thunder.last_traces(jitted)[-1].ops if op.parts)
    with pytest.raises(RuntimeError, match="device-side assert"):
        kernel(x)
    assert kernel.problem is None
