"""Puts the device's parts in place, in the order in which torch looks for them."""

import functools
import importlib.util
import sys

from gpu.simulated import library


class _BeforeTorchCuda:
    """An import hook. `torch.cuda` binds the C functions that it finds while it is imported."""

    def find_spec(self, name, path, target=None):
        if name == "torch.cuda":
            from gpu.simulated import bindings

            bindings.install()


@functools.cache
def install():
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPU must be installed before torch is imported.")
    if importlib.util.find_spec("triton") is None:
        raise RuntimeError("The simulated GPU needs Triton on PYTHONPATH: see tests/gpu/gpu.mk.")
    library.load()
    sys.meta_path.insert(0, hook := _BeforeTorchCuda())
    try:
        from gpu.simulated import attention, dropout, kernels, models, operators  # noqa: F401
    finally:
        sys.meta_path.remove(hook)
    operators.install()
    kernels.install()


def is_installed():
    return install.cache_info().currsize > 0
