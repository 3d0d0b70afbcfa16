"""Decides whether two results are the same to rounding."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch

# An element may be off by `relative` times the sum of its own size and the typical size in its
# tensor, plus `absolute`. Errors of rounding add up through a model, hence the margin over epsilon.
_TOLERANCES = {8: (1e-9, 1e-12), 4: (1e-4, 1e-6), 2: (1e-2, 1e-4), 1: (0.25, 1e-2)}
_BFLOAT16 = (5e-2, 1e-3)


def leaves(path: str, thing: Any, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yields the tensors and plain values in a result, by their paths."""
    seen = set() if seen is None else seen
    if isinstance(thing, numpy.ndarray | numpy.generic) and thing.dtype.kind in "biufc":
        thing = torch.tensor(numpy.array(thing), device="cpu")
    if isinstance(thing, torch.Tensor | str | int | float | complex | None):
        yield path, thing
        return
    if id(thing) in seen or callable(thing):
        return
    seen.add(id(thing))
    if isinstance(thing, Mapping):
        members = [(f"[{key!r}]", value) for key, value in thing.items()]
    elif isinstance(thing, list | tuple):
        members = [(f"[{n}]", item) for n, item in enumerate(thing)]
    elif dataclasses.is_dataclass(thing):
        members = [(f".{f.name}", getattr(thing, f.name, None)) for f in dataclasses.fields(thing)]
    else:
        members = [(f".{name}", value) for name, value in getattr(thing, "__dict__", {}).items()]
    for step, member in members:
        yield from leaves(path + step, member, seen)


def compare(found: Any, expected: Any, coarsest: torch.dtype | None = None) -> tuple[bool, str]:
    """Tells whether two results agree, and how closely. `coarsest` is the precision in use."""
    if isinstance(found, torch.Tensor) and isinstance(expected, torch.Tensor):
        return _compare_tensors(found, expected, coarsest)
    if isinstance(found, float) and isinstance(expected, float):
        a, b = (torch.tensor(x, dtype=torch.float64, device="cpu") for x in (found, expected))
        if _compare_tensors(a, b, coarsest or torch.float32)[0]:
            return True, f"{found:.6g}"
    elif type(found) is type(expected) and found == expected:
        return True, "identical"
    return False, f"is {_brief(found)}, in eager {_brief(expected)}"


def _brief(thing: Any) -> str:
    return "a tensor" if isinstance(thing, torch.Tensor) else repr(thing)[:60]


def _tolerance(dtype: torch.dtype) -> tuple[float, float]:
    return _BFLOAT16 if dtype == torch.bfloat16 else _TOLERANCES[dtype.to_real().itemsize]


def _compare_tensors(
    found: torch.Tensor, expected: torch.Tensor, coarsest: torch.dtype | None
) -> tuple[bool, str]:
    for attribute in ("shape", "dtype", "device", "layout"):
        ours, theirs = getattr(found, attribute), getattr(expected, attribute)
        if ours != theirs:
            return False, f"its {attribute} is {ours}, in eager {theirs}"
    a, b = (tensor.detach().to_dense().resolve_conj().flatten() for tensor in (found, expected))
    if a.is_meta or torch.equal(a, b):
        return True, "identical"
    if not (b.is_floating_point() or b.is_complex()):
        return False, f"{int((a != b).sum()):,} of {b.numel():,} elements differ"
    relative, absolute = max(_tolerance(b.dtype), _tolerance(coarsest or b.dtype))
    if b.dtype.itemsize < 4:
        a, b = a.float(), b.float()
    sizes = b.abs()
    nonzero = sizes[(sizes > 0) & sizes.isfinite()]
    typical = float(nonzero.median()) if nonzero.numel() else 0.0
    close = torch.isclose(a, b, relative, relative * typical + absolute, equal_nan=True)
    errors = (a - b).abs()
    if wrong := int((~close).sum()):
        largest = float(errors[~close].max())
        size = "in being NaN" if math.isnan(largest) else f"by up to {largest:.3g}"
        return False, f"{wrong:,} of {b.numel():,} elements differ, {size}"
    return True, f"largest difference {float(errors.nan_to_num(0.0).max()):.2g}"
