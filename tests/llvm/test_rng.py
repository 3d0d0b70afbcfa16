"""Dropout masks that the `llvm` executor draws from torch's stream."""

import pytest
import torch
import torch.nn.functional as F

import thunder_magic as thunder
from support import agree


def drawn_by(fn):
    return [claim.executor for claim in thunder.claims(fn) if "bernoulli" in claim.op]


@pytest.fixture(autouse=True)
def torch_draws_doubles():
    mask = torch.empty(5000).bernoulli_(0.5, generator=torch.Generator().manual_seed(0))
    doubles = torch.rand(5000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    if not torch.equal(mask.bool(), doubles < 0.5):
        pytest.skip("this build of torch draws masks in another way")


# 4368 elements use whole blocks of the generator's words, and 70001 several chunks.
@pytest.mark.parametrize("size", [4096, 4368, 4099, 70001])
@pytest.mark.parametrize("earlier", [0, 1, 623, 624])
def test_the_stream_is_torchs_from_any_position(size, earlier):
    def inputs():
        torch.rand(earlier)
        return torch.ones(size)

    fn = agree(lambda x: (F.dropout(x, 0.1), torch.randn(3), F.dropout(x, 0.7)), inputs)
    assert drawn_by(fn) == ["llvm", "llvm"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_dense_layout(dtype):
    fn = agree(
        lambda x: F.dropout(x, 0.3), lambda: torch.ones(9, 40, 17, dtype=dtype).permute(2, 0, 1)
    )
    assert drawn_by(fn) == ["llvm"]


@pytest.mark.parametrize("chance", [0.0, 1.0, 1e-3])
def test_extreme_chances_and_a_draw_into_an_argument(chance):
    fn = agree(lambda x: x.bernoulli_(chance), lambda: torch.ones(8192))
    assert set(drawn_by(fn)) == {"llvm"}


def test_an_unused_mask_is_still_drawn():
    fn = agree(lambda x: (F.dropout(x, 0.5), torch.rand(2))[1], lambda: torch.ones(8192))
    assert drawn_by(fn) == ["llvm"]


def test_small_masks_stay_on_torch():
    assert drawn_by(agree(lambda x: F.dropout(x, 0.5), lambda: torch.ones(64))) == ["torch"]
