"""Compiling modules, on spare threads."""

import ctypes
import threading

import pytest
import torch

from thunder_compiler.executors.llvm.jit import libraries
from thunder_compiler.executors.llvm.jit.jobs import Job


def test_faulty_ir_raises():
    with pytest.raises(RuntimeError, match="dominate"):
        libraries.load(
            "define i64 @f() { %a = add i64 %b, 1 %b = add i64 %a, 1 ret i64 %a }", ["f"]
        )


@pytest.mark.parametrize("threads", [1, 4])
def test_modules_compile_side_by_side_and_leave_no_thread(tmp_path, threads, monkeypatch):
    monkeypatch.setenv("THUNDER_MAGIC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    numbers = range(100 * threads, 100 * threads + 20)
    begun = [libraries.load(f"define i64 @f() {{ ret i64 {n} }}", ["f"]) for n in numbers]
    found = [ctypes.CFUNCTYPE(ctypes.c_int64)(library["f"])() for library in reversed(begun)]
    assert found == list(reversed(numbers))
    for thread in threading.enumerate():
        if thread.name == "thunder compiler":
            thread.join(60)
            assert not thread.is_alive()


def test_a_job_that_fails_raises_where_its_result_is_needed():
    with pytest.raises(ZeroDivisionError):
        Job(lambda: 1 / 0).result()
