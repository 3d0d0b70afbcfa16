"""The sources of random numbers that a trace can take as inputs, and their states."""

import random
from typing import Any

import numpy
import torch

KINDS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)


def get_state(source: Any) -> Any:
    if type(source) is random.Random:
        return source.getstate()
    if type(source) is numpy.random.RandomState:
        return source.get_state(legacy=False)
    if type(source) is numpy.random.Generator:
        return source.bit_generator.state
    return source.get_state()


def set_state(source: Any, state: Any) -> None:
    if type(source) is random.Random:
        source.setstate(state)
    elif type(source) is numpy.random.Generator:
        source.bit_generator.state = state
    else:
        source.set_state(state)
