import tempfile

import pytest

from gpu import backends


@pytest.fixture(params=backends.NAMES, scope="module")
def backend(request):
    return backends.load(request.param)


@pytest.fixture(autouse=True)
def _reproducers_stay_with_the_test(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
