"""The inline functions over the whole range of each type, against a wider type or eager."""

import math

import pytest
import torch

import thunder_magic as thunder
from thunder_compiler.executors.llvm import executor as llvm
from thunder_compiler.ir import Op, TensorType, Trace, Value, prims

EDGES = [0.0, 1.0, 2.0, 0.5, 3.0, math.inf, math.nan, 1e-45, 1e-38, 1e-320, 2e-308, 3e38, 1.7e308]
EDGES += [
    88.7,
    88.8,
    87.4,
    103.9,
    104.0,
    709.7,
    709.8,
    745.1,
    745.2,
    math.pi,
    math.pi / 2,
    1e5,
    1e22,
]
ULPS = {"exp": 2, "expm1": 3, "log": 2, "log1p": 2, "sin": 2, "cos": 2, "tanh": 4, "erf": 6}
FLOATS = [torch.float32, torch.float64]


def compiled(fn, *args):
    jitted = thunder.jit(fn, strict=True)
    jitted(*args)
    result = jitted(*args)
    assert {claim.executor for claim in thunder.claims(jitted)} == {"llvm"}
    return result


def primitive(name, *tensors):
    """One primitive as a kernel, whichever operators decompose into it."""
    inputs = tuple(Value("x", TensorType.of(tensor)) for tensor in tensors)
    result = Value("y", inputs[0].type)
    op = Op(getattr(prims, name), inputs, result=result, executor="llvm")
    (call,) = llvm.lower(Trace("f", inputs, (op,), (result,))).ops
    return call.target.fn(*(tensors[inputs.index(value)] for value in call.args))[0]


def edges(dtype):
    values = torch.tensor(EDGES, dtype=torch.float64).to(dtype)
    return torch.cat([values, -values])


def everywhere(dtype, count=50_001):
    """Random bit patterns, ordinary numbers of several sizes, and the edges."""
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    ordinary = [torch.randn(count, dtype=dtype) * scale for scale in (1e-3, 1, 5, 100, 3e4)]
    return torch.cat([bits, *ordinary, edges(dtype)])


def in_double(function, *args):
    """Steps keep torch off its own vector code, which is less exact at the edges."""
    return function(*(x.double().repeat_interleave(2)[::2] for x in args))


def assert_within(got, exact, ulps):
    want = exact.to(got.dtype)
    special = ~want.isfinite() | (exact == 0)
    torch.testing.assert_close(got[special], want[special], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[exact == 0].signbit(), want[exact == 0].signbit())
    size = want[~special].abs()
    unit = torch.nextafter(size, size.new_tensor(math.inf)) - size
    assert ((got[~special].double() - exact[~special]).abs() / unit).max() <= ulps


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ULPS)
def test_function_is_accurate_everywhere(name, dtype):
    function, x = getattr(torch, name), everywhere(dtype)
    assert_within(primitive(name, x), in_double(function, x), ULPS[name])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("function", "ulps"), [(torch.pow, 2), (torch.fmod, 0)])
def test_binary_function_is_accurate_everywhere(function, ulps, dtype):
    pairs = torch.cartesian_prod(edges(dtype), edges(dtype))
    x = torch.cat([everywhere(dtype, 5001), pairs[:, 0]])
    y = everywhere(dtype, 5001)
    y = torch.cat([y[torch.randperm(len(y))], pairs[:, 1]])
    exact = in_double(function, x, y)
    assert_within(primitive(function.__name__, x, y), exact, ulps)


@pytest.mark.parametrize("dtype", FLOATS)
def test_exp_of_what_cannot_be_positive_is_as_accurate(dtype):
    x = everywhere(dtype)
    assert_within(compiled(lambda x: (-x.abs()).exp(), x), in_double(torch.exp, -x.abs()), 2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers_that_are_whole_numbers_are_exact(dtype):
    pairs = [
        (b, e)
        for b in range(-40, 41)
        for e in range(40)
        if abs(b) ** e < 1 / torch.finfo(dtype).eps
    ]
    x, y = torch.tensor(pairs, dtype=dtype).T.contiguous()
    assert primitive("pow", x, y).tolist() == [b**e for b, e in pairs]


@pytest.mark.parametrize("dtype", FLOATS)
def test_saturating_functions_reach_one_and_stay_within_it(dtype):
    x = torch.linspace(-30, 30, 200_001, dtype=dtype)
    for y in compiled(lambda x: (x.tanh(), x.erf()), x):
        assert (y.min(), y.max(), y[0], y[-1]) == (-1, 1, -1, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_to_16_bits_is_eagers(dtype):
    halfway = (torch.arange(1 << 17, dtype=torch.int32) << 15).view(torch.float32)
    x = torch.cat([everywhere(torch.float32), halfway])
    torch.testing.assert_close(
        compiled(lambda x: x.to(dtype), x), x.to(dtype), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_integer_division_is_exact(dtype):
    def divide(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")

    a, b = (
        torch.randint(256, (4000 * dtype.itemsize,), dtype=torch.uint8).view(dtype) for _ in "ab"
    )
    small = torch.randint(-99, 99, (2, 4000)).to(dtype)
    a, b = torch.cat([a, a, small[0]]), torch.cat([b, small[1], small[1]])
    b[b == 0] = 1
    torch.testing.assert_close(compiled(divide, a, b), divide(a, b), rtol=0, atol=0)
