"""Everything in a capture that has to do with autograd."""

from thunder_compiler.capture.recording.training import Training
from thunder_compiler.capture.substitutes import (
    checkpoints,  # noqa: F401
    engine,  # noqa: F401
    gradients,  # noqa: F401
    optimizers,  # noqa: F401
)
from thunder_compiler.capture.training import functions  # noqa: F401
from thunder_compiler.capture.training.backward import record_backward

__all__ = ["Training", "record_backward"]
