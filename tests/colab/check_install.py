"""What holds in Colab's environment once the project is installed. `make test-colab` runs this."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

import thunder_compiler
import thunder_magic

NUMBA = """
import numba, numpy

@numba.njit
def total(a):
    return numpy.sin(a).sum()

a = numpy.arange(100.0)
assert abs(total(a) - numpy.sin(a).sum()) < 1e-9
assert "double*" in total.inspect_llvm(total.signatures[0]), "numba's pointers must stay typed"
"""
THUNDER = """
import torch, thunder_magic as thunder

f = thunder.jit(lambda x: (x.sin() * 2).softmax(-1), strict=True)
for x in torch.randn(3, 64, width := width + 64):
    torch.testing.assert_close(f(x), (x.sin() * 2).softmax(-1))
assert thunder.cache_hits(f) == 2 and {claim.executor for claim in thunder.claims(f)} == {"llvm"}
"""


def test_the_installed_copy_is_under_test():
    for package in (thunder_compiler, thunder_magic):
        assert Path(package.__file__).is_relative_to(sys.prefix)


def test_installing_changed_no_package():
    """environment.sh lists the packages before the project is installed."""
    before = set(Path(sys.prefix, "frozen").read_text().split())
    now = {f"{d.name}=={d.version}" for d in importlib.metadata.distributions()}
    assert {"ipython==7.34.0", "ipywidgets==7.7.1", "llvmlite==0.44.0"} <= before
    assert before - now == set()
    assert {package.partition("==")[0] for package in now - before} == {"thunder-magic"}


@pytest.mark.parametrize("parts", [(NUMBA, THUNDER), (THUNDER, NUMBA)], ids=["before", "after"])
def test_numba_works_in_the_same_process(parts, tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_MAGIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # Kernels then compile on a spare thread.
    script = "\n".join(["width = 0", *parts, *parts])
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], check=True)
