import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

from thunder_compiler.errors import CheckFailed

aten = torch.ops.aten
MAGNITUDES = [0, 1e-30, 1e-9, 0.1, 0.5, 0.999, 1, 2, 2.5, 7.3, 20.5, 88, 104, 1e10, math.inf]
# 32 elements leave eager no scalar tail, whose rounding and NaNs differ from its vector loop's.
FLOATS = [*MAGNITUDES, *(-float(x) for x in MAGNITUDES), math.nan, 6]
INTEGERS = [0, 1, -1, 2, -2, 3, 7, -7, 100, 127, -128, 255, 2**31 - 1, 1 - 2**31, 2**53 + 1, 9]


def hard(dtype):
    values = FLOATS if dtype.is_floating_point else INTEGERS * 2
    return torch.tensor(values).to(dtype)


def pairs(dtype):
    return hard(dtype).repeat_interleave(32), hard(dtype).repeat(32)


UNARY = """abs neg sign reciprocal frac floor ceil trunc round sqrt rsqrt exp log log2
    log10 log1p sin cos tan asin acos atan tanh asinh acosh atanh erf sigmoid relu
    deg2rad isnan isinf signbit logical_not nan_to_num"""


@pytest.mark.parametrize("name", UNARY.split())
def test_function_of_hard_values(matches, name):
    matches(getattr(torch, name), hard(torch.float32))


@pytest.mark.parametrize("name", "asin acos atan asinh acosh atanh".split())
def test_formula_keeps_float64_accuracy(matches, name):
    matches(getattr(torch, name), torch.cat([hard(torch.float64), torch.randn(992).double()]))


BINARY = """add sub mul div floor_divide remainder fmod copysign hypot atan2 xlogy heaviside
    eq lt ge logical_xor"""


@pytest.mark.parametrize("name", BINARY.split())
def test_function_of_hard_pairs(matches, name):
    x, y = pairs(torch.float32)
    if name in ("floor_divide", "remainder", "fmod"):  # eager gives NaN once x / y overflows
        y = torch.where(y.abs() == 1e-30, 3, y)
    matches(getattr(torch, name), x, y)


@pytest.mark.parametrize("name", "maximum minimum fmax fmin clamp_min logaddexp".split())
def test_nan_in_either_operand(matches, name):
    x, y = pairs(torch.float32)
    matches(getattr(torch, name), x + 0, y + 0)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 5, -1, -2, 0.5, -0.5, 1.7])
@pytest.mark.parametrize("varying", [False, True])
def test_power(matches, exponent, varying):
    matches(lambda x: x ** float(exponent), hard(torch.float32), varying=varying)


ACTIVATIONS = """relu relu6 leaky_relu elu selu celu gelu silu mish softplus sigmoid tanh hardtanh
    hardsigmoid hardswish hardshrink softshrink logsigmoid glu"""


@pytest.mark.parametrize("name", ACTIVATIONS.split())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activation_and_its_derivative(matches, name, dtype):
    matches(getattr(F, name), (torch.randn(4, 32) * 3).to(dtype), backward=True, scaled=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8])
def test_integer_rules(matches, dtype):
    def f(x, y):
        divisions = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // 4, x % 3
        return divisions, x * y, x + 300, x > 300, -x, x**3, x << 3, x >> 2, ~x ^ y, x / y

    x, y = pairs(dtype)
    matches(f, x, torch.where((y == 0) | (y == -1), 5, y))


def test_masks_add_as_or(matches):
    matches(lambda p, q: (p + q, p * q, p ^ q, ~p, p < q, p + 1, p * 0.5), *pairs(torch.bool))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("varying", [False, True])
def test_numbers_round_to_16_bits_where_eager_rounds_them(matches, dtype, varying):
    def f(x, single):
        return x + 0.1, 0.1 - x, x * 0.1, x / 0.3, x > 0.1, x.clamp(0.1, 0.7), x * single, x // 0.3

    x = torch.cat([torch.randn(63), torch.tensor([0.1])]).to(dtype)
    matches(f, x, torch.tensor(0.1), exact=True, varying=varying)


def test_promotion(matches):
    def f(small, wide, floats):
        return small * wide, small < wide, small == 0.5, floats + small, floats > wide, small / 2

    wide = torch.tensor(2.5, dtype=torch.float64)
    matches(f, torch.arange(8, dtype=torch.int16), wide, torch.randn(8).bfloat16())


@pytest.mark.parametrize("varying", [False, True])
def test_optimizer_arithmetic(matches, varying):
    def f(x, y):
        steps = x.addcmul(y, y, value=0.1), x.addcdiv(y, y * y + 1, value=-0.1)
        return steps, x.lerp(y, 0.1), x.lerp(y, 0.9), x.add(y, alpha=0.3), x.clamp(max=0.5)

    # Torch's kernels multiply and add in one rounding where they are built for AVX2 or later.
    is_fused = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    matches(f, torch.randn(37), torch.randn(37), exact=is_fused, scaled=True, varying=varying)


def test_results_take_eagers_strides(matches):
    def f(x, y):
        return x + y, y + x, x.clone(), x.contiguous(), x.double(), torch.ones_like(x), x[::2] > 0

    matches(f, torch.randn(4, 5).t(), torch.randn(5, 4))


def test_integer_division_by_zero_is_left_to_eager(compiled):
    x = torch.arange(1, 9)
    run = compiled(aten.remainder.Tensor, x, x)
    with pytest.raises(CheckFailed):
        run(x, x - 4)


@pytest.mark.parametrize(
    ("dtype", "number", "fits"),
    [(torch.float16, 1e9, False), (torch.float16, -math.inf, True), (torch.int8, 200.0, False)],
)
def test_number_that_overflows_the_dtype_is_left_to_eager(compiled, dtype, number, fits):
    x, mask = torch.ones(4, dtype=dtype), torch.tensor([True, False] * 2)
    run = compiled(aten.masked_fill.Scalar, x, mask, 1.0)
    with contextlib.nullcontext() if fits else pytest.raises(RuntimeError):
        x.masked_fill(mask, number)
    with contextlib.nullcontext() if fits else pytest.raises(CheckFailed):
        run(x, mask, number)


def test_reasons(reason):
    x = torch.randn(4)
    assert reason(aten.add.Tensor, x, x) is None
    assert reason(aten.lgamma.default, x) == "lgamma has no decomposition"
    assert "complex64" in reason(aten.add.Tensor, x.cfloat(), x)
    assert "empty" in reason(aten.exp.default, x[:0])
    assert "float64" in reason(aten.log2.default, x.double())
