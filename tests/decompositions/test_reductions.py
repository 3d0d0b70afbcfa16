import pytest
import torch
import torch.nn.functional as F

from support import agree

aten = torch.ops.aten
FLOATS = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("name", "sum mean var std logsumexp amax softmax log_softmax".split())
@pytest.mark.parametrize(("shape", "dim"), [((3, 37), -1), ((5, 3, 4), 1)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_reduction(matches, name, shape, dim, dtype):
    matches(lambda x: getattr(torch, name)(x, dim), torch.randn(shape).to(dtype), scaled=True)


def test_reductions_of_no_axes(matches):
    matches(lambda x: (x.sum(0), x.amax(-1), x.softmax(0), x.argmax(), x.any()), torch.randn(()))


def test_reductions_of_integers(matches):
    def f(x):
        return x.sum(), x.max(), x.min(1), x.argmax(0), x.all(1), x.count_nonzero(), x[:3].prod(0)

    matches(f, torch.randint(3, (5, 37), dtype=torch.uint8) * 100)


def test_first_nan_or_tie_gives_the_index(matches):
    x = torch.randint(-3, 4, (4, 37)).float()
    x[0, [7, 20]] = x[1, 36] = torch.nan
    matches(lambda x: (x.max(1), x.argmin(1), x.t().argmax(), x.aminmax(dim=0), x.nansum(1)), x + 0)


@pytest.mark.parametrize("order", [0, 1, 2, torch.inf, -torch.inf])
def test_norm(matches, order):
    matches(lambda x: torch.linalg.vector_norm(x, order, dim=(0, 2)), torch.randn(3, 4, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_elements_have_no_variance(matches, dtype):
    x = torch.tensor([[0.1], [1234.567], [-3e7]], dtype=dtype).repeat(1, 37)
    matches(lambda x: torch.var_mean(x, 1), x, exact=True)


def test_layer_norm_of_equal_elements_is_zero(compiled):
    x = torch.tensor([[0.1], [1234.567]]).repeat(1, 37)
    y, mean, _ = compiled(aten.native_layer_norm.default, x, [37], None, None, 1e-12)(x, 1e-12)
    assert not y.any() and torch.equal(mean, x[:, :1])


def test_infinities_reach_the_mean_as_in_eager(matches):
    x = torch.randn(4, 37)
    x[0, 5] = x[1, -1] = x[2, 5] = x[2, -1] = torch.inf
    matches(lambda x: torch.var_mean(x, 1), x, scaled=True)
    matches(lambda x: aten.native_batch_norm(x, *[None] * 4, True, 0.1, 1e-5), x[None], scaled=True)


def test_a_variance_that_overflows_scales_its_row_to_zero(matches):
    x = torch.randn(2, 64)
    x[0, 2], x[1, -1] = 1e30, -1e30
    matches(lambda x: F.layer_norm(x, [64]), x, scaled=True)


def test_masked_rows(matches):
    x = torch.randn(3, 19)
    x[0], x[1, ::2] = -torch.inf, -torch.inf
    matches(lambda x: (x.softmax(1), x.logsumexp(1), aten._safe_softmax(x, 1)), x)


LAYERS = {
    "softmax": lambda x, w, b: (x * w + b).softmax(1),
    "log_softmax": lambda x, w, b: (x * w + b).log_softmax(-1),
    "layer": lambda x, w, b: F.layer_norm(x, [6], w, b),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "batch, evaluating": lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().abs(), w, b),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_and_its_derivative(matches, name, dtype):
    inputs = [torch.randn(shape).to(dtype) for shape in ((4, 6, 5, 6), 6, 6)]
    matches(LAYERS[name], *inputs, backward=True, scaled=True)


def test_running_statistics(matches):
    def f(x, w, b, mean, variance):
        return aten._native_batch_norm_legit_functional(x, w, b, mean, variance, True, 0.1, 1e-5)

    matches(f, torch.randn(4, 3, 5) + 9, *torch.rand(4, 3), scaled=True, varying=True)


LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy"


@pytest.mark.parametrize("name", LOSSES.split())
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_loss_and_its_derivative(matches, name, reduction):
    scale = 1 if name == "binary_cross_entropy" else 4
    target = torch.rand(5, 7) * scale

    def f(x):
        return getattr(F, name)(x, target, reduction=reduction)

    matches(f, torch.rand(5, 7) * scale, backward=True, scaled=True)


@pytest.mark.parametrize("name", LOSSES.split())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_losses_round_where_eager_rounds(matches, name, dtype):
    x, target = (torch.rand(2, 4, 64) * (1 if name == "binary_cross_entropy" else 4)).to(dtype)
    matches(lambda x: getattr(F, name)(x, target, reduction="none"), x, backward=True, exact=True)


def test_16_bit_log_softmax_rounds_its_sum(matches):
    matches(lambda x: x.log_softmax(1), torch.randn(8, 64).bfloat16(), exact=True)


def test_loss_from_logits(matches):
    def f(x, target, weight):
        return F.binary_cross_entropy_with_logits(x, target, weight, pos_weight=weight)

    matches(f, torch.randn(5, 7) * 50, torch.rand(5, 7), torch.rand(7))


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3, 2)])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
def test_negative_log_likelihood(matches, shape, reduction, weighted):
    target = torch.randint(5, shape[:1] + shape[2:]) if len(shape) > 1 else torch.tensor(3)
    weight = torch.rand(5) if weighted else None

    def f(x):
        return F.nll_loss(x, target, weight, ignore_index=2, reduction=reduction)

    matches(f, torch.randn(shape), backward=True, scaled=True)


def test_loss_with_every_target_ignored(matches):
    target = torch.full((4,), -100)
    matches(lambda x: F.nll_loss(x, target), torch.randn(4, 5), backward=True, scaled=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_batch_norm_rounds_its_statistics_where_eager_does(dtype):
    def statistics(x, mean, variance):
        ones = torch.ones_like(mean)
        saved = torch.native_batch_norm(x, ones, ones, mean, variance, True, 0.5, 0.6)[1:]
        return *saved, mean, variance

    def inputs():
        return (torch.randn(8, 200, 81) * 5).to(dtype), *torch.rand(2, 200).to(dtype).unbind()

    jitted = agree(statistics, inputs)
    x, mean, variance = inputs()
    expected = statistics(x, mean.clone(), variance.clone())
    for ours, theirs in zip(jitted(x, mean, variance), expected, strict=True):
        assert (ours != theirs).sum() <= 4  # those that float32's own error tips over
