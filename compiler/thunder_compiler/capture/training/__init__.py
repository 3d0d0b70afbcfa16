"""Everything in a capture that has to do with autograd."""

from thunder_compiler.capture.training import checkpoints, engine, functions, optimizers, tensors  # noqa: F401
from thunder_compiler.capture.training.backward import record_backward
from thunder_compiler.capture.training.state import Training

__all__ = ["Training", "record_backward"]
