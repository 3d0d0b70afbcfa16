"""Repeats each ATen operation of an eager run in primitives, and compares the two."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from thunder_compiler.decompositions import Decomposer, why_not
from thunder_compiler.executors.registry import resolve
from thunder_compiler.ir import Op, TensorType, Trace, Value, checker
from thunder_compiler.options import Options
from thunder_compiler.passes.pipeline import optimize

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def lift(tree, data, varying=False):
    """The tree with values for its tensors, and if `varying` for its floats. Fills `data`."""
    if isinstance(tree, list | tuple):
        return [lift(item, data, varying) for item in tree]
    if torch.is_tensor(tree) or (varying and type(tree) is float):
        value = Value("x", TensorType.of(tree) if torch.is_tensor(tree) else float)
        data[value] = tree
        return value
    return tree


def compile_parts(op, executor):
    parts = Decomposer().parts(op)
    assert parts, why_not(op)
    trace = Trace("parts", tuple(op.inputs), parts, tuple(op.outputs))
    checker.check(trace)
    executors = resolve(executor)
    for part in parts:
        refusal = executors[0].decline(part)
        assert not refusal or not part.result.tensor.numel, f"{part}: {refusal}"
    return optimize(trace, Options(executors, strict=True))[-1].to_function()


def assert_agrees(got, want, exact, scaled):
    """`scaled` measures errors against the largest element, for sums whose terms cancel."""
    rows = zip(want.shape, got.stride(), want.stride(), strict=True)
    assert not want.numel() or all(n == 1 or ours == theirs for n, ours, theirs in rows)
    rtol = atol = 0 if exact else TOLERANCE.get(want.dtype, 0)
    if rtol and want.numel():
        largest = want.nan_to_num(0, 0, 0).abs().max().item()
        atol = rtol * max(largest, 1) if scaled else torch.finfo(want.dtype).tiny
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
    if want.is_floating_point() and not scaled:
        zeros = (got == 0) & (want == 0)
        assert torch.equal(got[zeros].signbit(), want[zeros].signbit()), "the sign of a zero"


class Shadow(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __init__(self, executor, exact, scaled, varying):
        super().__init__()
        self.executor, self.exact, self.scaled, self.varying = executor, exact, scaled, varying
        self.compared = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator._schema.is_mutable or "empty" in operator.name():
            return result
        data, wanted = {}, {}
        named = {key: lift(x, data, self.varying) for key, x in (kwargs or {}).items()}
        op = Op(operator, tuple(lift(args, data, self.varying)), named, lift(result, wanted))
        found = compile_parts(op, self.executor)(*(data[value] for value in op.inputs))
        for got, want in zip(found, wanted.values(), strict=True):
            try:
                assert_agrees(got, want, self.exact, self.scaled)
            except AssertionError as error:
                raise AssertionError(f"{op}: {error}") from None
        self.compared += 1
        return result


@pytest.fixture(params=["torch", "llvm"])
def executor(request):
    return request.param


@pytest.fixture
def matches(executor):
    """Asserts that every operation of a call, and of its backward, is decomposed and agrees."""

    def check(fn, *inputs, backward=False, exact=False, scaled=False, varying=False):
        if backward:
            inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        with Shadow(executor, exact, scaled, varying) as shadow:
            result = fn(*inputs)
        if backward:
            grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
            grad = grad.to(result.dtype)
            with shadow:
                torch.autograd.grad(result, [x for x in inputs if x.requires_grad], grad)
        assert shadow.compared

    return check


@pytest.fixture
def compiled(executor):
    """Compiles the parts of one call of an operator, into a function of its tensors and floats."""

    def make(operator, *args):
        op = Op(operator, tuple(lift(args, {}, True)), {}, lift(operator(*args), {}))
        return compile_parts(op, executor)

    return make


@pytest.fixture
def reason():
    """Why one call of an operator is not decomposed."""
    return lambda operator, *args: why_not(
        Op(operator, tuple(lift(args, {})), {}, lift(operator(*args), {}))
    )
