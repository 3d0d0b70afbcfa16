"""Decides whether a kernel's results are torch's, to rounding."""

from collections.abc import Callable, Sequence

import torch

from thunder_compiler.ir import Trace, prims

Tensor = torch.Tensor

_ROUNDINGS = 64  # how many units in the last place float32 and float64 may drift
_STEPS = frozenset("lt le gt ge eq ne floor ceil trunc round fmod signbit copysign".split())
_SHARE_ON_A_STEP = 1e-3


def difference(
    region: Trace,
    found: Sequence[Tensor],
    expected: Sequence[Tensor],
    varied: Callable[[], Sequence[Tensor]],
) -> str | None:
    """How the first tensor that is wrong differs, or None.

    Where that is more than a few roundings, the problem may be ill-conditioned. `varied` gives
    torch's results under other rounding, and the kernel may be about as far off as those are.
    """
    coarsest, has_steps = _coarsest(region), _has_steps(region)
    others: Sequence[Tensor] = ()
    for k, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        allowed = int(_SHARE_ON_A_STEP * theirs.numel()) if has_steps else 0
        wrong = _differing(ours, theirs, coarsest)
        if int(wrong.sum()) > allowed and theirs.is_floating_point():
            others = others or varied()
            noise = _finite(theirs.double() - others[k]).abs().max()
            wrong &= ~((ours.double() - theirs).abs() <= 8 * noise)
        if (count := int(wrong.sum())) > allowed:
            first = int(wrong.flatten().byte().argmax())
            a, b = ours.flatten()[first].item(), theirs.flatten()[first].item()
            return (
                f"{count} of the {theirs.numel()} elements of its result {k} differ from torch's, "
                f"the first being {a!r} for {b!r}"
            )
    return None


def _differing(ours: Tensor, theirs: Tensor, coarsest: float) -> Tensor:
    if not theirs.is_floating_point():
        return ours != theirs
    tolerance = max(coarsest, _tolerance(theirs.dtype))
    wide = torch.promote_types(theirs.dtype, torch.float32)
    ours, theirs = ours.to(wide), theirs.to(wide)
    typical = float(_finite(theirs).abs().mean(dtype=torch.float64))
    return ~torch.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True)


def _tolerance(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else _ROUNDINGS)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _coarsest(region: Trace) -> float:
    """The tolerance of the narrowest float that the region rounds to on its way."""
    dtypes = {value.tensor.dtype for op in region.ops for value in op.outputs}
    return max([_tolerance(dtype) for dtype in dtypes if dtype.is_floating_point], default=0.0)


def _has_steps(region: Trace) -> bool:
    """Whether a rounding error can change a result by a whole step, as in `x > x.mean()`."""
    for op in region.ops:
        if any(value.is_tensor and value.tensor.dtype.is_floating_point for value in op.inputs):
            truncates = op.target is prims.cast and not op.result.tensor.dtype.is_floating_point
            if truncates or op.name in _STEPS:
                return True
    return False
