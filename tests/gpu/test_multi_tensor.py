"""Independent nests in one launch: their results, their order, and the code that Triton makes."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

import thunder_magic as thunder
from gpu import backends
from gpu.test_primitives import compare, data
from gpu.traces import triton_regions
from thunder_compiler.executors.triton.program import Program, compile_kernel
from thunder_compiler.ir import TensorType, Value

SIZES = [1, 7, 8, 130, 1024, 1031, 2048, 2056, 4097, 6144, 9000, 9001]


def updates(emit, *tensors):
    for x, step in zip(tensors[::2], tensors[1::2], strict=True):
        emit.write(x, emit.sub(x, emit.mul(step, 0.5)))
    return ()


def launches(build, *shapes):
    inputs = [Value("x", TensorType.dense(x, torch.float32, torch.device("cuda"))) for x in shapes]
    programs = [Program(x, lambda _: backends.H100) for x in triton_regions(build, *inputs)]
    return [launch for program in programs for launch in program.launches]


@backends.needs("triton", "triton-interpret", "triton-compile")
def test_updates_and_sums_of_many_sizes(backend):
    def build(emit, *tensors):
        sums = [emit.sum(x, (0,)) for x in tensors[::2]]
        return [*sums, *updates(emit, *tensors)]

    compare(backend, build, *(data(n) + k for n in SIZES for k in range(2)))


def test_equal_updates_share_a_launch_and_a_body():
    (launch,) = launches(updates, *([1024 * n] for n in range(1, 101) for _ in range(2)))
    assert launch.kernel.functions.count("tl.store") == 1
    assert launch.kernel.programs == sum(range(1, 101))


def test_parameters_fit_every_driver():
    found = launches(updates, *[[1024]] * 1200)
    assert len(found) == 3 and all(8 * len(x.slots) + 16 <= 4096 for x in found)


def test_a_nest_waits_for_what_it_reads_and_for_the_readers_of_what_it_writes():
    def build(emit, x, y):
        rows = emit.neg(emit.slice(x, 0, 1, 34, 1))
        emit.write(x, emit.full((64, 64), 1, torch.float32, x.tensor.device))
        return rows, emit.neg(y)

    first, second = launches(build, [64, 64], [300])
    assert (len(first.slots), len(second.slots)) == (4, 1)


@backends.needs("triton-compile")
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_search_for_a_tensor_keeps_loads_wide_and_takes_no_registers(capability, tmp_path):
    import triton

    (launch,) = launches(updates, *([1000 * n] for n in range(129, 209) for _ in range(2)))
    compiled = compile_kernel(launch.kernel, (), capability)
    moves = re.findall(r"(?:ld|st)\.global\S*", compiled.asm["ptx"])
    assert moves and all(move.endswith(".v4.b32") for move in moves), moves
    (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    usage = subprocess.run([tool, "-res-usage", cubin], capture_output=True, text=True, check=True)
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", usage.stdout)
    assert int(registers) <= 40 and stack == "0"


@backends.needs("triton")
def test_a_write_waits_for_the_reader_of_a_view_that_torch_took():
    def function(x, w, row):
        y = x @ w
        y[0] += 1
        taken = y[row].exp()
        y[:, 4:7] = x[:, :3]
        return y, taken

    jitted = thunder.jit(function, executors=["triton"], check_kernels=False)
    for row in range(2, 7):
        x, w = torch.randn(64, 8, device="cuda") / 3, torch.randn(8, 640, device="cuda")
        torch.testing.assert_close(jitted(x, w, row), function(x, w, row))
    assert thunder.cache_hits(jitted) >= 3
