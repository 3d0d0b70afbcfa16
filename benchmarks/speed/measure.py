"""Measures one workload under each compiler, in a process whose caches are empty."""

import ctypes
import functools
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import thunder_magic
from benchmarks.speed.workload import Workload
from thunder_compiler.executors.memory import empty_pool

EAGER, PEER, OURS = "eager", "torch.compile", "thunder"
COMPILERS: dict[str, Callable[[Any], Any]] = {
    EAGER: lambda program: program,
    PEER: lambda program: torch.compile(program),
    OURS: thunder_magic.jit,
}
_ROUNDS, _ROUND_SECONDS = 9, 0.1
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 5e-2}

Step = Callable[[], Any]


def measure(make: Callable[[], Workload], compilers: list[str]) -> dict[str, dict[str, Any]]:
    """For each compiler: seconds a `step`, `wait`, `peak` bytes and `bandwidth`; or an `error`."""
    if PEER in compilers:  # its start-up, once in a process, is not counted
        torch.compile(lambda x: x.cos() * 2)(torch.ones(64))
    steps: dict[str, Step] = {}
    results: dict[str, dict[str, Any]] = {}
    for name in compilers:
        torch.manual_seed(0)
        workload = make()
        program = COMPILERS[name](workload.program)
        step = functools.partial(workload.step, program)
        try:
            start = _now()
            third = [step() for _ in range(3)][-1]
            results[name] = {"first": _now() - start}
            if name == EAGER:
                expected = [tensor.clone() for tensor in _tensors(third)]
            _compare(_tensors(third), expected)
            if name == OURS and not thunder_magic.cache_hits(program):
                raise AssertionError("it was not compiled")
        except Exception as error:
            results[name] = {
                "error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            }
            continue
        steps[name], third = step, None

    for name, step in steps.items():
        results[name]["peak"] = _peak_bytes(step)
    if workload.traffic:
        source, target = torch.zeros(2, workload.traffic // 8)
        steps["copy"] = lambda: target.copy_(source)
    seconds = _interleaved(steps)
    for name in steps.keys() & results.keys():
        results[name]["step"] = seconds[name]
        results[name]["wait"] = max(results[name].pop("first") - 3 * seconds[name], 1e-3)
        results[name]["bandwidth"] = seconds["copy"] / seconds[name] if workload.traffic else None
    return results


def _tensors(result: Any) -> list[torch.Tensor]:
    return [result] if torch.is_tensor(result) else list(result)


def _compare(found: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = _TOLERANCES.get(theirs.dtype, 0)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds(step: Step, repeats: int) -> float:
    start = _now()
    for _ in range(repeats):
        step()
    return (_now() - start) / repeats


def _interleaved(steps: dict[str, Step]) -> dict[str, float]:
    """Medians over rounds in which each takes a turn, so that all meet the same noise."""
    repeats = {name: int(_ROUND_SECONDS / _seconds(step, 3)) + 1 for name, step in steps.items()}
    rounds = [
        {name: _seconds(steps[name], n) for name, n in repeats.items()} for _ in range(_ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


def _peak_bytes(step: Step) -> int | None:
    """How far three steps raise the memory in use, starting with nothing cached."""
    gc.collect()
    if torch.get_default_device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _seconds(step, 3)
        return torch.cuda.max_memory_allocated() - before
    try:
        empty_pool()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except (OSError, AttributeError):  # not Linux with the GNU C library
        return None
    before = _resident("VmRSS")
    _seconds(step, 3)
    return max(_resident("VmHWM") - before, 0)


def _resident(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) << 10
