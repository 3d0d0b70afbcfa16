"""Whole functions through `jit`, forward and backward, against eager."""

import os

import pytest
import torch

import thunder_magic as thunder
from gpu.workloads import WORKLOADS, adam_step
from thunder_compiler.ir import Kernel

# Compiling one program takes a second or two.
EXAMPLES = {"triton-interpret": 150, "nvfuser-meaning": 60, "triton": 40, "triton-simulated": 60}


def kernels(trace, executor):
    return [
        op for op in trace.ops if isinstance(op.target, Kernel) and op.executor == executor.name
    ]


def leaves(tree):
    return [x for item in tree for x in (leaves(item) if isinstance(item, list) else [item])]


def observe(function, make_inputs, device, seed, backward):
    torch.manual_seed(seed)
    with torch.device(device):
        inputs = make_inputs()
    tensors = leaves(inputs)
    wanted = [x.requires_grad_() for x in tensors if backward and x.is_floating_point()]
    result = function(*inputs)
    if backward:
        result.backward(torch.randn_like(result))
    return [result, *tensors, *(x.grad for x in wanted if x.grad is not None)]


def assert_near(found, expected):
    """Sums cancel, so the error is measured against the largest element."""
    for ours, theirs in zip(found, expected, strict=True):
        rtol = {torch.bfloat16: 1.6e-2, torch.float32: 1e-5}.get(theirs.dtype, 0)
        atol = rtol * float(theirs.detach().double().abs().max())
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)
        assert ours.stride() == theirs.stride()


CASES = [
    pytest.param(
        workload, backward, id=f"{workload.__name__}-{'backward' if backward else 'forward'}"
    )
    for workload in WORKLOADS
    for backward in (False, True)
    if not (backward and workload is adam_step)
]


@pytest.mark.parametrize(("workload", "backward"), CASES)
def test_workload(backend, workload, backward):
    function, make_inputs = workload(backend.shrink)
    jitted = thunder.jit(function, executors=[backend.executor], strict=True)
    for seed in range(3):
        found, expected = (
            observe(f, make_inputs, backend.device, seed, backward) for f in (jitted, function)
        )
        assert_near(found, expected)
    assert thunder.cache_hits(jitted) == 2
    assert kernels(thunder.last_traces(jitted)[-1], backend.executor)
    assert not backward or kernels(thunder.last_backward_traces(jitted)[-1], backend.executor)


def test_generated_programs(backend):
    """THUNDER_MAGIC_EXAMPLES=2000 gives a long run."""
    given = pytest.importorskip("hypothesis").given
    from programs import check, programs, seeded

    count = int(os.environ.get("THUNDER_MAGIC_EXAMPLES", EXAMPLES.get(backend.name, 10)))
    fused = []

    @seeded(count)
    @given(programs())
    def run(program):
        jitted = check(program, [backend.executor], backend.device)
        if thunder.cache_hits(jitted):
            fused.extend(kernels(thunder.last_traces(jitted)[-1], backend.executor))

    run()
    assert len(fused) >= count // 4
