"""The layout of the state of torch's CPU generator, a Mersenne Twister."""

import numpy
import torch

WORDS = 624
_SIZE = 5056
_FIELDS = numpy.dtype(
    [("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", WORDS)]
)


def has_known_layout(state: torch.Tensor) -> bool:
    return state.numel() == _SIZE


def read(state: torch.Tensor) -> tuple[numpy.ndarray, int]:
    """Returns the words, and how many of them have been used."""
    fields = numpy.frombuffer(state.numpy(), _FIELDS, 1)
    return fields["words"][0], WORDS + 1 - int(fields["left"][0])


def write(state: torch.Tensor, words: numpy.ndarray, used: int) -> None:
    fields = numpy.frombuffer(state.numpy(), _FIELDS, 1)
    fields["words"], fields["next"], fields["left"] = words, used, WORDS + 1 - used
