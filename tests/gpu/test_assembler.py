"""Cubins for a driver that is older than Triton's ptxas."""

import pytest

from gpu import backends
from thunder_compiler.executors.triton import assembler

pytestmark = backends.needs("triton-compile")

# It answers as CUDA 14's would, and its cubins can be told from real ones.
NEWER_PTXAS = """#!/bin/sh
if [ "$1" = --version ]; then echo "Cuda compilation tools, release 14.0, V14.0.1"; exit; fi
for last; do :; done
printf "CUDA 14" >"$last"
"""


def compile_for(driver, capability=90, fuses=False):
    import triton
    import triton.language as tl

    def multiply_add(x):
        tl.store(x, tl.load(x) * tl.load(x + 1) + tl.load(x + 2))

    source = triton.compiler.ASTSource(triton.jit(multiply_add), {"x": "*fp32"})
    return assembler.compile_for(source, capability, {"enable_fp_fusion": fuses}, driver)


@pytest.fixture
def newer_ptxas(tmp_path, monkeypatch):
    tool = tmp_path / "ptxas"
    tool.write_text(NEWER_PTXAS)
    tool.chmod(0o700)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tool))
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(tool))


@pytest.mark.parametrize("capability", [75, 90])
def test_an_older_driver_gets_the_cubin_of_an_older_ptxas(newer_ptxas, capability):
    exact, fused = (compile_for(12040, capability, fuses).asm["sass"] for fuses in (False, True))
    assert "FMUL" in exact and "FFMA" not in exact and "FFMA" in fused


def test_a_driver_that_is_new_enough_gets_tritons_own_cubin(newer_ptxas, monkeypatch):
    monkeypatch.setattr("triton.backends.nvidia.compiler.ptx_get_version", lambda _: 86)
    assert compile_for(14000).asm["cubin"] == b"CUDA 14"


def test_without_a_fitting_ptxas_the_error_names_the_remedy(newer_ptxas, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match=r"CUDA 14\.0.*CUDA 11\. Update .*nvcc-cu11"):
        compile_for(11080)
