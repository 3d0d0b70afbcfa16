"""What Triton makes of our kernels, read from the compiled code."""

import re

import pytest
import torch

from gpu import backends
from gpu.traces import triton_regions
from thunder_compiler.executors.triton.program import Program, compile_kernel
from thunder_compiler.ir import TensorType, Value

pytestmark = backends.needs("triton-compile")


def programs_of(build, *shapes, dtype=torch.float32, gpu=backends.H100):
    """No tensor is made, so sizes cost nothing."""
    inputs = [Value("x", TensorType.dense(shape, dtype, torch.device("cuda"))) for shape in shapes]
    return [Program(region, lambda _: gpu) for region in triton_regions(build, *inputs)]


def kernels_of(*args, **kwargs):
    return [x.kernel for program in programs_of(*args, **kwargs) for x in program.launches]


def ptx(kernel, capability=90):
    return compile_kernel(kernel, (), capability).asm["ptx"]


def widened(build):
    def run(emit, *xs):
        result = build(emit, *(emit.cast(x, torch.float32) for x in xs))
        results = result if type(result) is tuple else (result,)
        return tuple(emit.cast(each, xs[0].tensor.dtype) for each in results)

    return run


def biased(emit, x, bias):
    return emit.tanh(emit.add(x, emit.broadcast(bias, x.tensor.shape)))


def transposed(emit, x, y):
    return emit.add(x, emit.permute(y, (1, 0)))


def centred(emit, x):
    return emit.sub(x, emit.broadcast(emit.amax(x, (1,)), x.tensor.shape))


def column_sums(emit, x):
    return emit.sum(x, (0,))


def less(emit, x, statistic):
    return emit.sub(x, emit.broadcast(statistic, x.tensor.shape))


def log_softmax(emit, x):
    x = centred(emit, x)
    return less(emit, x, emit.log(emit.sum(emit.exp(x), (1,))))


def standardized(*axes):
    def build(emit, x):
        x = less(emit, x, emit.div(emit.sum(x, axes), 1000.0))
        scale = emit.rsqrt(emit.sum(emit.mul(x, x), axes))
        return emit.mul(x, emit.broadcast(scale, x.tensor.shape))

    return build


def norm_backward(emit, x, grad):
    products = emit.mul(x, grad)
    return less(emit, grad, emit.sum(products, (1,))), emit.sum(products, (0,))


def looked_up(emit, table, index):
    index = emit.cast(index, torch.int64)
    emit.require(emit.lt(index, table.tensor.shape[0]))
    shape = (index.tensor.shape[0], table.tensor.shape[1])
    return emit.gather(table, 0, emit.broadcast(index, shape))


def wide_accesses(kernel, capability=90):
    return re.findall(r"(ld|st)\.global\S*\.v(?:4\.b32|2\.b64)", ptx(kernel, capability))


LARGE = {
    "pointwise": (biased, (2048, 3072), (1, 3072)),
    "transposed": (transposed, (2048, 4096), (4096, 2048)),
    "short rows": (centred, (65536, 64)),
    "held rows": (centred, (4096, 4096)),
    "looped rows": (centred, (1024, 65536)),
    "few rows": (centred, (4, 1 << 22)),
    "columns": (column_sums, (65536, 768)),
    "one-pass softmax": (log_softmax, (1024, 65536)),
    "channels": (standardized(0, 2), (128, 64, 3136)),
    "channels last": (standardized(0), (401_408, 64)),
    "rows and columns": (norm_backward, (16384, 768), (16384, 768)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", LARGE)
def test_large_kernels_fill_the_gpu_with_wide_loads(case, dtype):
    build, *shapes = LARGE[case]
    first = kernels_of(widened(build), *shapes, dtype=dtype)[0]
    assert first.programs >= 2 * backends.H100.processors
    loads = re.findall(r"ld\.global\S*", ptx(first))
    assert loads and all(load.endswith((".v4.b32", ".v2.b64")) for load in loads), loads


ODD = {
    "a ragged total": (lambda emit, x: emit.neg(x), lambda n: [(n,)], 1_000_003),
    "a value for each row": (less, lambda n: [(4096, n), (4096, 1)], 50_257),
    "short rows": (log_softmax, lambda n: [(65536, n)], 197),
    "held rows": (log_softmax, lambda n: [(4096, n)], 5001),
    "looped rows": (log_softmax, lambda n: [(4096, n)], 50_257),
}


@pytest.mark.parametrize("case", ODD)
def test_odd_lengths_get_the_wide_loads_and_stores_of_even_ones(case):
    build, shapes, length = ODD[case]
    dtype = torch.float32 if case == "short rows" else torch.bfloat16
    (odd,) = kernels_of(widened(build), *shapes(length), dtype=dtype)
    (even,) = kernels_of(widened(build), *shapes(length // 64 * 64), dtype=dtype)
    assert set(wide_accesses(odd)) == {"ld", "st"}
    assert wide_accesses(odd) == wide_accesses(even)
    assert compile_kernel(odd, (), 90).metadata.shared <= 512  # The middle stays in registers.


FORMS = {
    "peeled, held": (log_softmax, (4096, 1001)),
    "peeled, one-pass": (log_softmax, (4096, 50_257)),
    "spread softmax": (log_softmax, (2, 1_000_003)),
    "spread moments": (standardized(0, 2), (128, 32, 784)),
    "rows and columns": (norm_backward, (16384, 8192), (16384, 8192)),
    "assertion": (looked_up, (50_257, 768), (8192, 1)),
}


@pytest.mark.parametrize("gpu", backends.SHARED_BYTES, ids=lambda gpu: f"sm_{gpu.capability}")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_compiles_for_each_gpu(form, gpu):
    build, *shapes = FORMS[form]
    kernels = kernels_of(widened(build), *shapes, dtype=torch.bfloat16, gpu=gpu)
    assert len(kernels) == (3 if "spread" in form else 2 if "columns" in form else 1)
    assert "ld" in wide_accesses(kernels[0], gpu.capability)
    for kernel in kernels:
        compiled = compile_kernel(kernel, (), gpu.capability)
        assert compiled.metadata.shared <= backends.SHARED_BYTES[gpu]
        assert ("__assertfail" in compiled.asm["ptx"]) == (form == "assertion")


def test_a_one_pass_softmax_exchanges_nothing_between_threads_in_its_loops():
    (kernel,) = kernels_of(widened(log_softmax), (4096, 50_257), dtype=torch.bfloat16)
    loops = re.findall(r"(?ms)^(\$L__BB\w+):[^\n]*Loop Header(.*?)bra\s+\1;", ptx(kernel))
    assert len(loops) == 2
    assert not any("bar.sync" in body or "shfl" in body for _, body in loops)


@pytest.mark.parametrize(
    "shape", [(70_000, 40_001), (70_000, 40_000), (1, 3_000_000_000), (3_000_000_000, 2)]
)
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
