import tempfile
import warnings

import pytest

from gpu import backends
from thunder_compiler.errors import ThunderWarning


@pytest.fixture(params=backends.NAMES, scope="module")
def backend(request):
    return backends.load(request.param)


@pytest.fixture(autouse=True)
def _no_silent_replacement(tmp_path, monkeypatch):
    """A kernel that torch replaces gives right results, so only the warning shows the fault."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # for reproducers
    with warnings.catch_warnings():
        warnings.simplefilter("error", ThunderWarning)
        yield
