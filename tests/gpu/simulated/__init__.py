"""A `cuda:0` made of host memory, for a CPU build of torch. docs/executors.md says what it shows.

Call `install()` before torch is imported, or run a script with `python -m gpu.simulated`.
"""

from gpu.simulated.installation import install, is_installed
from gpu.simulated.instruments import counting, memory_limit, take_assertions, take_faults

__all__ = ["counting", "install", "is_installed", "memory_limit", "take_assertions", "take_faults"]
