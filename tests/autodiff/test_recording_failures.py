"""A failure while the backward is recorded does not leave later calls on the slow path."""

import pytest
import torch

import thunder_magic as thunder
from thunder_compiler.autodiff.runtime import replay
from thunder_compiler.capture.dispatch import operators
from thunder_compiler.capture.training.formulas import Taping
from thunder_compiler.errors import ThunderWarning

failures = []


def fail_once():
    if failures:
        raise failures.pop()


def failing_first(function, when=lambda *args: True):
    def run(*args):
        if when(*args):
            fail_once()
        return function(*args)

    return run


@pytest.fixture(params=["seed", "recorder"])
def jitted(request, monkeypatch):
    """A function whose recording meets the error in `failures`. The slow path is forbidden."""
    if request.param == "seed":
        monkeypatch.setattr(Taping, "_zeros", failing_first(Taping._zeros))
    else:
        record = failing_first(operators._record, lambda session, *_: session.status.dry)
        monkeypatch.setattr(operators, "_record", record)
    monkeypatch.setattr(replay, "gradients", lambda *_: pytest.fail("the forward runs twice"))
    return thunder.jit(lambda x: x.sin().sum())


def train(jitted):
    x = torch.randn(5, requires_grad=True)
    jitted(x).backward()
    torch.testing.assert_close(x.grad, x.detach().cos())


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        MemoryError(),
    ],
)
def test_after_a_lack_of_memory_the_next_call_is_recorded(jitted, error):
    failures.append(error)
    for _ in range(4):
        train(jitted)
    assert thunder.cache_hits(jitted) == 2
    assert "memory ran out" in thunder.explain(jitted)


@pytest.mark.parametrize("error", [RuntimeError("ours"), IndexError("ours")])
def test_a_fault_of_the_capture_is_reported(jitted, error):
    failures.append(error)
    with pytest.warns(ThunderWarning, match="the capture failed"):
        train(jitted)
    train(jitted)
    assert thunder.cache_hits(jitted) == 0
