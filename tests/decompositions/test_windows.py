"""Sums over windows: pooling, resizing, convolutions and thin products."""

import pytest
import torch
import torch.nn.functional as F

POOLS = {
    "max": lambda x: F.max_pool2d(x, 2),
    "max, padded": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max, ceiling": lambda x: F.max_pool2d(x, (2, 3), 2, dilation=(2, 1), ceil_mode=True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average, wide": lambda x: F.avg_pool2d(x, (4, 5), (1, 2), 2),
    "average inside": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_with_ties_and_nans(matches, name):
    x = torch.randint(3, (2, 3, 8, 10)).float()
    x[0, 0], x[0, 1, 2:4, 3] = -torch.inf, torch.nan
    matches(POOLS[name], x, scaled=True)


@pytest.mark.parametrize(
    "resize",
    [
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.max_pool2d(x, (4, 2)),
        lambda x: F.adaptive_avg_pool2d(x, (2, 5)),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (24, 10)),
    ],
)
def test_resizing_and_its_derivative(matches, resize):
    x = torch.randn(2, 3, 8, 10).contiguous(memory_format=torch.channels_last)
    matches(resize, x, backward=True, scaled=True)


@pytest.mark.parametrize("size", [(74, 1001), (37, 1554), (100, 800)])
@pytest.mark.parametrize("corners", [False, True])
def test_bilinear_positions_are_eagers(matches, size, corners):
    def f(x):
        return F.interpolate(x, size, mode="bilinear", align_corners=corners)

    matches(f, torch.randn(1, 2, 37, 777), scaled=True)


@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((2, 1, 9, 20), (2, 1, 3, 3), {"padding": 1}),
        ((2, 20, 9, 31), (20, 1, 3, 3), {"stride": 2, "padding": (0, 1)}),
        ((1, 3, 9, 20), (6, 1, 5, 3), {"dilation": (1, 2), "padding": 2}),
        ((2, 20, 40), (20, 1, 4), {"padding": 3}),
        ((1, 1, 5, 6, 14), (1, 1, 3, 3, 3), {}),
    ],
)
def test_convolution_within_channels(matches, shape, filters, options):
    def f(x, weight, bias):
        convolve = getattr(F, f"conv{x.ndim - 2}d")
        return convolve(x, weight, bias, groups=x.shape[1], **options)

    matches(f, torch.randn(shape), torch.randn(filters), torch.randn(filters[0]), scaled=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((9000,), (9000,)),
        ((130, 70), (70,)),
        ((1, 70), (70, 130)),
        ((1000, 3), (3, 3)),
        ((4, 300, 7), (4, 7, 1)),
        ((2, 3, 1), (2, 1, 5)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_thin_product(matches, left, right, dtype):
    matches(torch.matmul, torch.randn(left).to(dtype), torch.randn(right).to(dtype), scaled=True)


def test_linear_layer_of_one_row(matches):
    matches(F.linear, torch.randn(1, 70), torch.randn(130, 70), torch.randn(130), scaled=True)
