"""Philox 4x32-10 on torch, which gives `prims.dropout_mask` its meaning.

Words of 32 bits are held in int64, whose products wrap and so keep all 64 bits.
"""

from collections.abc import Sequence
from typing import Any

import torch

_WORD = 0xFFFFFFFF
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_PIECES = 16  # The work on an element holds some 80 bytes, so a mask is made piece by piece.
_SMALLEST_PIECE = 4096


def philox(key: int, counter: Sequence[Any]) -> tuple[Any, ...]:
    """Returns four random words for a 64-bit key and a counter of four integers or tensors."""
    a, b, c, d = counter
    for step in range(_ROUNDS):
        low_key, high_key = key + step * _KEY_STEPS[0], (key >> 32) + step * _KEY_STEPS[1]
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b = (second >> 32 ^ b ^ low_key & _WORD) & _WORD, second & _WORD
        c, d = (first >> 32 ^ d ^ high_key & _WORD) & _WORD, first & _WORD
    return a, b, c, d


def mask(
    length: int, seed: int, offset: int, bound: int, threads: int, width: int, device: torch.device
) -> torch.Tensor:
    result = torch.empty(length, dtype=torch.bool, device=device)
    size = max(-(-length // _PIECES), _SMALLEST_PIECE)
    for start in range(0, length, size):
        place = torch.arange(start, min(start + size, length), device=device)
        group = place // width
        position = group // threads * (4 if width == 2 else width) + place % width
        counter = position // 4 + offset % 2**64 // 4
        a, b, c, d = philox(seed, (counter & _WORD, counter >> 32, group % threads, 0))
        is_even = position % 2 == 0
        word = torch.where(position % 4 < 2, a.where(is_even, b), c.where(is_even, d))
        result[start : start + size] = word < bound
    return result
