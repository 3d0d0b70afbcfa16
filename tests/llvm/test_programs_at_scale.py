"""Generated programs, with every size threshold so low that small tensors take the large paths."""

import os
import weakref

import pytest
from hypothesis import HealthCheck, given, settings

from programs import check, programs
from thunder_compiler.executors.llvm import kernels, staging, tiling
from thunder_compiler.fusion import dataflow, splitting

EXAMPLES = int(os.environ.get("THUNDER_MAGIC_EXAMPLES", "100"))


@pytest.fixture
def low_thresholds(monkeypatch):
    for module, name, value in [
        (splitting, "_CACHED", 8),
        (splitting, "_LONG_ROW", 8),
        (splitting, "_LONG_COLUMN", 4),
        (tiling, "_THREAD_WORK", 8),
        (staging, "_ROW_CHUNK", 7),
        (staging, "_COLUMN_CHUNK", 5),
        (staging, "_TRANSPOSE_BLOCK", 8),
        (staging, "_WIDE", 4),
        (dataflow, "_LARGE_BYTES", 64),
        (kernels, "_SCRATCH_BYTES", 128),
        (kernels, "_compiled", weakref.WeakValueDictionary()),
    ]:
        monkeypatch.setattr(module, name, value)


@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(program=programs())
def test_large_paths_agree_with_eager(low_thresholds, program):
    check(program, ["llvm"])
