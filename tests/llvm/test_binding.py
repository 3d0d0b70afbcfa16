"""llvmlite's releases, and what happens where it does not work."""

import subprocess
import sys
import types

import pytest
import torch

import thunder_magic as thunder
from support import agree
from thunder_compiler.executors.llvm import binding, machine

WITHOUT_LLVMLITE = """
import sys
sys.modules["llvmlite"] = None
import torch, thunder_magic as thunder
from thunder_magic import doctor

f = thunder.jit(lambda x: x.sin() * 2, strict=True)
for x in torch.randn(3, 4096):
    assert torch.equal(f(x), x.sin() * 2)
assert thunder.cache_hits(f) == 2 and {claim.executor for claim in thunder.claims(f)} == {"torch"}
print(*doctor.executor_lines())
"""


def test_the_other_executors_need_no_llvmlite():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_LLVMLITE], encoding="utf-8")
    assert "llvmlite does not load" in output and "pip install" in output


def test_without_jitlink_llvm_is_unavailable_and_torch_takes_over(monkeypatch):
    def refuse(use_jit_link):
        raise RuntimeError("JITLink is not currently available on Windows")

    monkeypatch.setattr(binding.llvm(), "create_lljit_compiler", refuse)
    for name in ("linker", "unavailable"):
        monkeypatch.setattr(binding, name, getattr(binding, name).__wrapped__)
    jitted = agree(lambda x: x.sin() * 2, lambda: torch.randn(4096))
    assert {claim.executor for claim in thunder.claims(jitted)} == {"torch"}
    with pytest.raises(ValueError, match=r"'llvm' is not available.*on Windows.*WSL"):
        thunder.jit(torch.sin, executors=["llvm"])


@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("generic", "+avx2,+clzero", "znver3"),
        ("generic", "+avx2,-clzero", "generic"),
        ("znver5", "+avx2,+clzero", "znver5"),
    ],
)
def test_a_zen_that_llvm_does_not_know_counts_as_zen_3(monkeypatch, name, features, expected):
    found = types.SimpleNamespace(flatten=lambda: features)
    monkeypatch.setattr(binding.llvm(), "get_host_cpu_name", lambda: name)
    monkeypatch.setattr(binding.llvm(), "get_host_cpu_features", lambda: found)
    assert machine.host.__wrapped__().cpu == expected
