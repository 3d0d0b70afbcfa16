"""What Triton makes of our kernels, read from the compiled code."""

import re

import pytest
import torch

from gpu import backends
from gpu.traces import triton_regions
from thunder_compiler.executors.triton.program import Program, compile_kernel
from thunder_compiler.ir import TensorType, Value

pytestmark = backends.needs("triton-compile")


def programs_of(build, *shapes, dtype=torch.float32):
    """No tensor is made, so sizes cost nothing."""
    inputs = [Value("x", TensorType.dense(shape, dtype, torch.device("cpu"))) for shape in shapes]
    return [Program(region, lambda _: backends.H100) for region in triton_regions(build, *inputs)]


def kernels_of(*args, **kwargs):
    return [x.kernel for program in programs_of(*args, **kwargs) for x in program.launches]


def ptx(kernel, capability=90):
    return compile_kernel(kernel, (), capability).asm["ptx"]


def widened(build):
    def run(emit, *xs):
        result = build(emit, *(emit.cast(x, torch.float32) for x in xs))
        return emit.cast(result, xs[0].tensor.dtype)

    return run


def biased(emit, x, bias):
    return emit.tanh(emit.add(x, emit.broadcast(bias, x.tensor.shape)))


def transposed(emit, x, y):
    return emit.add(x, emit.permute(y, (1, 0)))


def centred(emit, x):
    return emit.sub(x, emit.broadcast(emit.amax(x, (1,)), x.tensor.shape))


def column_sums(emit, x):
    return emit.sum(x, (0,))


LARGE = {
    "pointwise": (biased, (2048, 3072), (1, 3072)),
    "transposed": (transposed, (2048, 4096), (4096, 2048)),
    "short rows": (centred, (65536, 64)),
    "held rows": (centred, (4096, 4096)),
    "looped rows": (centred, (1024, 65536)),
    "few rows": (centred, (4, 1 << 22)),
    "columns": (column_sums, (65536, 768)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", LARGE)
def test_large_kernels_fill_the_gpu_with_wide_loads(case, dtype):
    build, *shapes = LARGE[case]
    first = kernels_of(widened(build), *shapes, dtype=dtype)[0]
    assert first.programs >= 2 * backends.H100.processors
    loads = re.findall(r"ld\.global\S*", ptx(first))
    assert loads and all(load.endswith((".v4.b32", ".v2.b64")) for load in loads), loads


@pytest.mark.parametrize("shape", [(70_000, 40_000), (1, 3_000_000_000), (3_000_000_000, 2)])
def test_more_elements_than_32_bits_can_count(shape):
    kernels = kernels_of(centred, shape)
    assert "program.to(tl.int64)" in kernels[0].source
    for kernel in kernels:
        assert kernel.programs < 2**31 and ptx(kernel)


@pytest.mark.parametrize("capability", [75, 80, 89, 100, 120])
def test_other_gpus(capability):
    (kernel,) = kernels_of(widened(centred), (512, 300), dtype=torch.bfloat16)
    assert f".target sm_{capability}" in ptx(kernel, capability)


def test_products_are_rounded_as_in_eager():
    (kernel,) = kernels_of(lambda emit, x: emit.div(emit.add(emit.mul(x, x), x), x), (4096,))
    assert "fma" not in ptx(kernel) and "div.rn.f32" in ptx(kernel)
