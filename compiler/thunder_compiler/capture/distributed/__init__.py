"""Everything in a capture that has to do with torch.distributed."""

from thunder_compiler.capture.distributed.gradients import Gradients
from thunder_compiler.capture.distributed.state import Distributed

__all__ = ["Distributed", "Gradients"]
