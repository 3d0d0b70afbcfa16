"""Claiming, lowering, the torch executor and the checker."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import thunder_magic as thunder
from support import agree
from thunder_compiler.errors import InvalidTrace
from thunder_compiler.executors.base import Executor
from thunder_compiler.ir import Op, TensorType, Trace, Value, checker, prims
from thunder_compiler.passes.pipeline import apply

aten = torch.ops.aten


class Picky(Executor):
    """Takes the operations that `wants`, and leaves them to run as they are."""

    def __init__(self, name, wants):
        self.name, self.wants = name, wants

    def decline(self, op):
        return None if self.wants(op) else f"{self.name} does not want it"


def owners(jitted):
    return [(claim.op, claim.executor) for claim in thunder.claims(jitted)]


def matrix():
    return torch.randn(8, 8)


def test_each_pass_leaves_a_trace_that_is_python():
    traces = thunder.last_traces(agree(lambda x: x.sin_() + 1, matrix))
    assert [trace.stage for trace in traces[:2]] == ["capture", "functionalize"]
    assert all(trace.seconds > 0 for trace in traces[1:])
    for trace in traces:
        compile(str(trace), trace.stage, "exec")


def test_the_first_executor_wins_at_any_level():
    inner = Picky("inner", lambda op: op.target is aten.gelu.default)
    outer = Picky("outer", lambda op: not op.is_aten and op.name in ("gelu", "sin"))
    jitted = agree(lambda x: F.gelu(x).sin().cos(), matrix, executors=[inner, outer])
    assert owners(jitted) == [("gelu", "inner"), ("sin", "outer"), ("cos", "torch")]
    last = thunder.claims(jitted)[-1]
    assert last.declined == {"inner": "inner does not want it", "outer": "outer does not want it"}
    assert "F.gelu(x).sin().cos()" in last.source.text


def test_an_operator_is_not_opened_for_torch_to_run_its_primitives():
    executor = Picky("exp", lambda op: op.target is prims.exp)
    jitted = agree(lambda x: x.softmax(0), matrix, executors=[executor])
    assert owners(jitted) == [("softmax", "torch")]


def test_what_no_one_fuses_runs_as_the_call_that_was_written():
    jitted = agree(lambda x: torch.linalg.inv(x + 9 * torch.eye(8)), matrix, executors=["torch"])
    assert "torch.linalg.inv(" in str(thunder.last_traces(jitted)[-1])


def test_fused_operations_name_their_kernel():
    claims = thunder.claims(agree(lambda x: x.t().sin().softmax(0), matrix, executors=["llvm"]))
    fusions = {claim.op: claim.fusion for claim in claims}
    assert fusions["sin"] == fusions["softmax"] == "llvm_0"


class Broken(Picky):
    def lower(self, trace):
        raise KeyError("a bug")


class BrokenAtOnce(Picky):
    def decline(self, op):
        raise KeyError("a bug")


@pytest.mark.parametrize("kind", [Broken, BrokenAtOnce])
def test_a_failing_executor_costs_one_warning(kind):
    executors = [kind("broken", lambda op: op.name == "sin"), "llvm"]
    jitted, x = thunder.jit(lambda x: x.sin().sin().cos(), executors=executors), matrix()
    with pytest.warns(thunder.ThunderWarning, match="'broken' failed.*a bug.*report") as caught:
        for _ in range(3):
            torch.testing.assert_close(jitted(x), x.sin().sin().cos())
    assert len(caught) == 1
    assert thunder.cache_hits(jitted) == 2
    assert owners(jitted)[-1] == ("cos", "llvm")
    assert "a bug" in thunder.claims(jitted)[0].declined["broken"]
    assert any("Traceback" in str(trace) for trace in thunder.last_traces(jitted))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls):
        return False


@pytest.mark.parametrize("executor", ["torch", "llvm"])
def test_a_chain_of_views_is_one_call(executor):
    def fn(x):
        return x.view(4, 16)[1:].t()[2].unsqueeze(0).cumprod(1), x.t().t().cumprod(0)

    jitted = agree(fn, lambda: torch.randn(9, 8)[1:], executors=[executor])
    run, x = thunder.last_traces(jitted)[-1].to_function(), matrix()
    with Calls() as calls:
        run(x)
    assert sorted(calls.names) == ["as_strided.default", "cumprod.default", "cumprod.default"]


def value(name, *shape):
    return Value(name, TensorType.dense(shape, torch.float32, torch.device("cpu")))


X, Y, Z, LONG = value("x", 3), value("y", 3), value("z", 3), value("long", 4)


@pytest.mark.parametrize(
    "ops, message",
    [
        ([], "the result 'y' is not defined"),
        ([Op(prims.exp, (Z,), {}, Y)], "'z' is read where it is not defined, in `y = prims.exp"),
        ([Op(prims.exp, (X,), {}, Y)] * 2, "'y' is assigned twice"),
        ([Op(prims.exp, (X,), {}, LONG)], r"said to be cpu f32\[4\], but it is cpu f32\[3\]"),
        ([Op(aten.add.Tensor, (X,), {}, Y)], "the arguments do not fit aten::add"),
        ([Op(torch.sin, (X,), {}, Y)], "use an overload such as"),
        ([Op(aten.exp.default, (X,), {}, Y, parts=(Op(prims.exp, (X,), {}, Z),))], "no part"),
        (
            [Op(prims.exp, (X,), {}, Y), Op(prims.write, (X, Y)), Op(prims.require, (Y,))],
            "this can fail, but an input has been written",
        ),
    ],
)
def test_the_checker_names_the_pass_and_the_fault(ops, message):
    trace = Trace("f", (X,), (Op(prims.exp, (X,), {}, Y),), (Y,))
    checker.check(trace)
    with pytest.raises(InvalidTrace, match=f"the pass 'mine' .*{message}"):
        apply([("mine", lambda trace: trace.with_ops(ops))], trace, check=checker.check)
