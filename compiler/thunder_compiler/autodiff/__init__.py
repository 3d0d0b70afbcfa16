"""Compiles the backward of a call, and joins forward and backward to `torch.autograd`."""

from thunder_compiler.autodiff.pipeline import build
from thunder_compiler.autodiff.runtime.join import Escaped
from thunder_compiler.autodiff.tape.entries import Tape

__all__ = ["Escaped", "Tape", "build"]
