"""Emits elementary functions on vectors of float or double, inline and over the whole range.

Each reduces its argument exactly, and then evaluates a minimax polynomial or a ratio of two.
Coefficients are listed from the constant term up. Errors stay within a few units in the last place.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from thunder_compiler.executors.llvm.builder import BITS, Vector


@dataclass(frozen=True)
class _Format:
    fraction: int  # bits
    bias: int
    ln2: tuple[float, float]  # the first ends in zeros, so that its multiples are exact
    half_pi: tuple[float, float, float]
    max_angle: float  # beyond it, three parts of pi are not enough
    exp: tuple[float, ...]  # (exp(r) - 1 - r) / r^2, for |r| < ln(2) / 2
    log: tuple[float, ...]  # (2 atanh(s) / s - 2) / s^2, in s^2
    sin: tuple[float, ...]  # (sin(r) / r - 1) / r^2, in r^2, for |r| < 0.8
    cos: tuple[float, ...]  # (cos(r) - 1 + r^2 / 2) / r^4, likewise

    @property
    def rounder(self) -> float:
        """Adding this number rounds to an integer, which then stands in the low bits."""
        return 1.5 * 2.0**self.fraction


# fmt: off
_FORMATS = {
    "float": _Format(
        23, 127, (0.693359375, -2.12194440e-4),
        (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15), 1e5,
        exp=(0.5, 0.16666545, 0.04166629, 0.008366429, 0.0013945986),
        log=(0.6666666, 0.40000334, 0.28537294, 0.23582424),
        sin=(-0.16666654, 0.0083320895, -0.00019505185),
        cos=(0.041666646, -0.0013887251, 2.4424826e-05),
    ),
    "double": _Format(
        52, 1023, (0.6931471803691238, 1.9082149292705877e-10),
        (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33), 1e12,
        exp=(0.5, 0.16666666666666677, 0.0416666666666667, 0.008333333333322077,
             0.001388888888886784, 0.0001984126988516391, 2.4801587358952415e-05,
             2.7557245048413613e-06, 2.755724391658551e-07, 2.510878144342712e-08,
             2.092413337661077e-09),
        log=(0.6666666666666734, 0.3999999999941393, 0.2857142874254602, 0.2222219855725083,
             0.18183565150460387, 0.15314029364366474, 0.14796163880111915),
        sin=(-0.16666666666666624, 0.008333333333320212, -0.00019841269827996168,
             2.7557313049026997e-06, -2.5050655560865258e-08, 1.5890758793770932e-10),
        cos=(0.04166666666666658, -0.0013888888888871139, 2.4801587287563292e-05,
             -2.755731378467546e-07, 2.087564456894112e-09, -1.1355504636581633e-11),
    ),
}
# In float: erf(x) / x as a ratio in x^2, for |x| < 4.
_ERF = ((1.1283791, 0.19355574, 0.05310318, 0.0038838133, 0.0002845782, 1.9867198e-06),
        (1.0, 0.50486684, 0.11535443, 0.015208182, 0.0011856887, 3.7420177e-05))
# In double: erf(x) / x - 1 in x^2, for |x| < 1; and erfc(x) exp(x^2) as a ratio, from 1 to 6.
_ERF_NEAR = (0.12837916709551256, -0.3761263890318355, 0.11283791670945247, -0.02686617064327512,
             0.005223977607414935, -0.0008548325989309113, 0.00012055295309485935,
             -1.4924744462103952e-05, 1.6447515310153463e-06, -1.6209158583203961e-07,
             1.3722904489262603e-08, -7.801060319217762e-10)
_ERF_FAR = ((1.000000004577475, 1.567214043272101, 1.2160339612668514, 0.5679490502813475,
             0.1666128306338717, 0.029156110808637288, 0.0024220397537638065),
            (1.0, 2.695593264353263, 3.2576849387898856, 2.3005134834080665, 1.0325440333526406,
             0.2974565860728556, 0.05167804342425167, 0.004292949029138034))
# fmt: on


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.mad(x, coefficient)
    return result


def _exp_parts(x: Vector, offset: int) -> tuple[Vector, Vector]:
    """Gives `r`, and `n + offset` in the low bits of an integer, such that `x = r + n ln(2)`."""
    f = _FORMATS[x.element]
    shifted = x.mad(1 / math.log(2), f.rounder + offset)
    n = shifted - (f.rounder + offset)
    return n.mad(-f.ln2[1], n.mad(-f.ln2[0], x)), shifted.bits()


def exp(x: Vector) -> Vector:
    f = _FORMATS[x.element]
    # 2^n comes in two factors, so that denormal results are right. At the lower limit both are 0.
    limit = 2 * f.bias * math.log(2)
    r, n = _exp_parts(x.at_least(-limit).at_most(0.75 * limit), 2 * f.bias)
    half = n >> 1
    factors = [(part << f.fraction).as_float() for part in (half, n - half)]
    return _polynomial(r, (1.0, 1.0, *f.exp)) * factors[0] * factors[1]


def exp_of_nonpositive(x: Vector) -> Vector:
    """This is cheaper than `exp`: over half the range, one of the factors of 2^n is a constant."""
    f, shift = _FORMATS[x.element], 64
    r, n = _exp_parts(x.at_least(-(f.bias + shift) * math.log(2)), f.bias + shift)
    series = _polynomial(r, [c / 2**shift for c in (1.0, 1.0, *f.exp)])
    return series * (n << f.fraction).as_float()


def expm1(x: Vector) -> Vector:
    f = _FORMATS[x.element]
    r, n = _exp_parts(x.at_least(-40.0).at_most((f.bias + 1.25) * math.log(2)), f.bias - 1)
    scale = (n << f.fraction).as_float()  # half of 2^n, which may itself overflow
    half = scale.mad((r * r).mad(_polynomial(r, f.exp), r), scale - 0.5)
    return (abs(x) < 1e-17).select(x, half + half)


def tanh(x: Vector) -> Vector:
    """Computes `h / (h + 1)`, where `h = expm1(2 |x|) / 2`."""
    f = _FORMATS[x.element]
    size = abs(x).at_most(20.0)
    shifted = size.mad(2 / math.log(2), f.rounder + f.bias)
    r = (shifted - (f.rounder + f.bias)).mad(-math.log(2) / 2, size)
    scale = (shifted.bits() << f.fraction).as_float()
    series = _polynomial(r, [c * 2 ** (k + 1) for k, c in enumerate(f.exp)])
    h = scale.mad((r * r).mad(series, r), scale.mad(0.5, -0.5))
    return ((h / (h + 1.0)).bits() | (x.bits() & x.like(-0.0).bits())).as_float()


def _log_parts(x: Vector) -> tuple[Vector, Vector]:
    """Gives `k` and `m` such that `x = 2^k (1 + m)`, with `1 + m` between sqrt(1/2) and sqrt(2)."""
    f = _FORMATS[x.element]
    is_denormal = x < 2.0 ** (1 - f.bias)
    bits = is_denormal.select(x * 2.0**f.fraction, x).bits()
    biased = (bits - x.like(math.sqrt(0.5)).bits() + (f.bias << f.fraction)) >> f.fraction
    m = (bits - ((biased - f.bias) << f.fraction)).as_float() - 1.0
    k = (biased | x.like(f.rounder).bits()).as_float() - (f.rounder + f.bias)
    return is_denormal.select(k - float(f.fraction), k), m


def _log_of_positive(x: Vector) -> Vector:
    f = _FORMATS[x.element]
    k, m = _log_parts(x)
    s = m / (m + 2.0)
    z, half_square = s * s, m * m * 0.5
    small = s.mad(z.mad(_polynomial(z, f.log), half_square), k * f.ln2[1])
    return k.mad(f.ln2[0], m - (half_square - small))


def _log_at_the_edges(x: Vector, inside: Vector) -> Vector:
    edge = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(inside, edge)


def log(x: Vector) -> Vector:
    return _log_at_the_edges(x, _log_of_positive(x))


def log1p(x: Vector) -> Vector:
    whole = x + 1.0
    lost = (x - (whole - 1.0)) / whole  # what rounding the sum took from the logarithm
    return whole.equals(1.0).select(x, _log_at_the_edges(whole, _log_of_positive(whole) + lost))


def _sine(x: Vector, quarter_turns: int) -> Vector:
    """Computes `sin(x + quarter_turns * pi / 2)`, for moderate `x`."""
    f = _FORMATS[x.element]
    shifted = x.mad(2 / math.pi, f.rounder)
    n, quadrant = shifted - f.rounder, shifted.bits() + quarter_turns
    r = x
    for part in f.half_pi:
        r = n.intrinsic("fma", -part, r)
    z = r * r
    odd = (r * z).mad(_polynomial(z, f.sin), r)
    even = _polynomial(z, (1.0, -0.5, *f.cos))
    top = BITS[x.element] - 1
    result = ((quadrant << top) < 0).select(even, odd)
    return (result.bits() ^ ((quadrant >> 1) << top)).as_float()


def sin(x: Vector) -> Vector:
    near = x.equals(0.0).select(x, _sine(x, 0))
    return _by_lane("sin", abs(x) > _FORMATS[x.element].max_angle, near, x)


def cos(x: Vector) -> Vector:
    return _by_lane("cos", abs(x) > _FORMATS[x.element].max_angle, _sine(x, 1), x)


def erf(x: Vector) -> Vector:
    if x.element == "float":
        x = x.at_least(-4.0).at_most(4.0)
        z = x * x
        ratio = x * (_polynomial(z, _ERF[0]) / _polynomial(z, _ERF[1]))
        return (z > 15.4).select(x * 0.5, ratio).at_least(-1.0).at_most(1.0)
    size = abs(x).at_most(6.0)
    z = size * size
    far = 1.0 - exp(-z) * _polynomial(size, _ERF_FAR[0]) / _polynomial(size, _ERF_FAR[1])
    return (
        (size < 1.0).select(size.mad(_polynomial(z, _ERF_NEAR), size), far).intrinsic("copysign", x)
    )


def _fast_two_sum(large: Vector, small: Vector) -> tuple[Vector, Vector]:
    total = large + small
    return total, small - (total - large)


def _double_double_power(x: Vector, y: Vector) -> Vector:
    """Computes a moderate `exp(y log(x))` in double-double arithmetic."""
    f = _FORMATS[x.element]
    k, m = _log_parts(x)
    divisor, divisor_low = _fast_two_sum(m.like(2.0), m)
    inverse = 1.0 / divisor
    s = m * inverse
    s_low = (-s).mad(divisor_low, (-s).intrinsic("fma", divisor, m)) * inverse
    z = s * s
    high, low = _fast_two_sum(k * f.ln2[0], s + s)
    low = k.mad(f.ln2[1], (s_low + s_low).mad(z + 1.0, low))
    high, low = _fast_two_sum(high, (s * z).mad(_polynomial(z, f.log), low))
    t = y * high
    shifted = t.mad(1 / math.log(2), f.rounder + f.bias)
    n = shifted - (f.rounder + f.bias)
    t_low = n.mad(-f.ln2[1], y.mad(low, y.intrinsic("fma", high, -t)))
    r, r_low = _fast_two_sum(n.mad(-f.ln2[0], t), t_low)
    high, low = _fast_two_sum(r.like(1.0), r)
    result = high + (r * r).mad(_polynomial(r, f.exp), r_low.mad(high, low))
    result = result * (shifted.bits() << f.fraction).as_float()
    is_moderate = (abs(t) < 700.0) & (abs(y) < 32.0) & (x < math.inf)
    result = x.equals(0.0).select((y < 0.0).select(math.inf, x), result)
    return _by_lane("pow", ~is_moderate & x.differs(0.0) | y.is_nan(), result, x, y)


def pow(x: Vector, y: Vector) -> Vector:
    size = abs(x)
    if x.element == "double":
        result = _double_double_power(size, y)
    else:
        wide = exp(log(size.convert("fpext", "double")) * y.convert("fpext", "double"))
        result = wide.convert("fptrunc", "float")
    is_whole = y.intrinsic("trunc").equals(y)
    half = y * 0.5
    is_odd = is_whole & half.intrinsic("trunc").differs(half)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    result = ((x < 0.0) & (x > -math.inf) & ~is_whole).select(math.nan, result)
    is_one = y.equals(0.0) | x.equals(1.0) | (size.equals(1.0) & abs(y).equals(math.inf))
    return is_one.select(1.0, result)


def fmod(a: Vector, b: Vector) -> Vector:
    size, unit = abs(a), abs(b)
    times = (size / unit).intrinsic("trunc")
    rest = (-times).intrinsic("fma", unit, size)
    rest = (rest < 0.0).select(rest + unit, rest)  # the quotient was rounded up
    is_exact = (times < 2.0 ** _FORMATS[a.element].fraction) & (unit < math.inf)
    return _by_lane("fmod", ~is_exact, rest.intrinsic("copysign", a), a, b)


def _by_lane(name: str, wanted: Vector, otherwise: Vector, *args: Vector) -> Vector:
    """Calls the C library's function in the wanted lanes, which are rare."""
    code, element, results = otherwise.code, otherwise.element, [otherwise]
    arrays = [code.stack(element, otherwise.lanes) for _ in args]
    with code.when(wanted.any(), results, unlikely=True):
        for array, arg in zip(arrays, args, strict=True):
            array.store(arg)
        with code.loop(0, otherwise.lanes, at_least_once=True) as lane:
            places = [array + lane for array in arrays]
            numbers = [place.read() for place in places]
            places[0].write(code.call(element, name + "f" * (element == "float"), *numbers))
        results[0] = wanted.select(arrays[0].load(otherwise.lanes), results[0])
    return results[0]
