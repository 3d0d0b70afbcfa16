"""Work from outside deep learning, with other dtypes and with odd sizes."""

import torch
import torch.nn.functional as F

from benchmarks.speed.workload import Workload, calling


def option_prices_f64(count: int = 500_009) -> Workload:
    """Black and Scholes's formula."""

    def price(spot, strike, years):
        rate, volatility = 0.03, 0.25
        spread = volatility * years.sqrt()
        d = ((spot / strike).log() + (rate + volatility**2 / 2) * years) / spread
        bond = strike * (-rate * years).exp()
        return spot * normal(d) - bond * normal(d - spread)

    def normal(x):
        return 0.5 + 0.5 * (x / 2**0.5).erf()

    return calling(price, *torch.rand(3, count, dtype=torch.float64) + 0.5)


def wave_equation(rows: int = 2047) -> Workload:
    """One leapfrog step on a torus."""

    def advance(now, before):
        around = now.roll(1, 0) + now.roll(-1, 0) + now.roll(1, 1) + now.roll(-1, 1)
        return 2 * now - before + 0.2 * (around - 4 * now)

    now, before = torch.randn(2, rows, 2049)
    return calling(advance, now, before, traffic=3 * now.nbytes)


def gravity(bodies: int = 1001) -> Workload:
    def accelerations(places, masses):
        apart = places[None] - places[:, None]
        inverse = (apart.square().sum(-1) + 0.01).rsqrt()
        return (apart * (masses * inverse**3)[..., None]).sum(1)

    return calling(accelerations, torch.randn(bodies, 3), torch.rand(bodies) / bodies)


def image_batch_u8(images: int = 32, side: int = 299) -> Workload:
    """Pixels to normalized planes."""

    def prepare(pixels, mean, deviation):
        return ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2).contiguous()

    pixels = torch.randint(256, (images, side, side, 3), dtype=torch.uint8)
    return calling(prepare, pixels, torch.rand(3), torch.rand(3) + 0.2, traffic=5 * pixels.nbytes)


def game_of_life_u8(rows: int = 2000) -> Workload:
    def generation(cells):
        padded = F.pad(cells, (1, 1, 1, 1))
        rows = padded[:-2] + padded[1:-1] + padded[2:]
        count = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
        return ((count == 3) | ((count == 4) & (cells == 1))).to(torch.uint8)

    return calling(generation, torch.randint(2, (rows, 3000), dtype=torch.uint8))


def gaussian_mixture(count: int = 20_000) -> Workload:
    """The expectation step, with diagonal covariances."""

    def responsibilities(points, centres, spreads):
        z = (points[:, None] - centres) / spreads
        density = -0.5 * z.square().sum(-1) - spreads.log().sum(-1)
        return density.softmax(1), density.logsumexp(1).mean()

    points, centres = torch.randn(count, 17), torch.randn(12, 17)
    return calling(responsibilities, points, centres, torch.rand(12, 17) + 0.5)


def standardized_table(rows: int = 100_003) -> Workload:
    """Column statistics that skip missing values."""

    def standardize(table):
        known = ~table.isnan()
        count = known.sum(0)
        centred = torch.where(known, table - table.nansum(0) / count, 0)
        return centred / (centred.square().sum(0) / count).sqrt()

    table = torch.randn(rows, 45)
    return calling(standardize, table.masked_fill(table > 2, torch.nan))


def box_overlaps(boxes: int = 1500) -> Workload:
    def overlaps(a, b):
        def area(corners):
            return (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])

        low, high = torch.max(a[:, None, :2], b[:, :2]), torch.min(a[:, None, 2:], b[:, 2:])
        sides = (high - low).clamp(min=0)
        common = sides[..., 0] * sides[..., 1]
        return common / (area(a)[:, None] + area(b) - common)

    corner = torch.rand(2, boxes, 2)
    return calling(overlaps, *torch.cat([corner, corner + torch.rand_like(corner) + 0.1], -1))


WORKLOADS = [
    option_prices_f64,
    wave_equation,
    gravity,
    image_batch_u8,
    game_of_life_u8,
    gaussian_mixture,
    standardized_table,
    box_overlaps,
]
