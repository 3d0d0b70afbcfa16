import os
import tempfile

import pytest
import torch

os.environ["THUNDER_MAGIC_CHECK"] = "1"
_kernels = tempfile.TemporaryDirectory(prefix="thunder-magic-tests-")
os.environ["THUNDER_MAGIC_CACHE_DIR"] = _kernels.name


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
