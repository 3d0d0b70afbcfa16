import os
import tempfile

import pytest
import torch

os.environ["THUNDER_MAGIC_CHECK"] = "1"
_kernels = tempfile.TemporaryDirectory(prefix="thunder-magic-tests-")
os.environ["THUNDER_MAGIC_CACHE_DIR"] = _kernels.name


def pytest_configure(config):
    """Torch stands in for a faulty pass or kernel, so only the warning shows the fault."""
    config.addinivalue_line("filterwarnings", "error::thunder_compiler.errors.ThunderWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
