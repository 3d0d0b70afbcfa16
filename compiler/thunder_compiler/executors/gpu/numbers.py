"""Python numbers as operands."""

import torch


def convert(number: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """What a primitive makes of a number among tensors of this dtype."""
    wide = torch.float64 if isinstance(number, float) else torch.int64
    return torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()
