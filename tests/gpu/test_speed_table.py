"""The benchmark's verdict on the aims, and its code path on `cuda:0`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpu import backends

ROOT = Path(__file__).parents[2]
NAMES = ["kernels.a", "kernels.b", "models.c", "graphs.c", "launches.d"]


def row(eager, peer, ours, **more):
    steps = {"eager": eager, "torch.compile": peer, "thunder": ours}
    found = {name: {"step": seconds} for name, seconds in steps.items()}
    found["thunder"] |= more
    return found


@backends.needs("nvfuser-meaning")
@pytest.mark.parametrize(
    ("changes", "kernels", "models"),
    [
        ({}, "met (geometric mean 1.50x)", "met (the least is"),
        ({"launches.d": row(1, 1, 9)}, "met (", "met ("),
        ({"kernels.a": row(4, 3, 4)}, "NOT MET (geometric mean 1.06x)", "met ("),
        ({"graphs.c": row(4, 3, 4)}, "met (", "NOT MET (the least is graphs.c, 0.75x)"),
        ({"models.c": row(1, 3, 2)}, "met (", "NOT MET (the least is models.c, 0.50x)"),
        ({"kernels.b": row(4, 3, 2, warning="!")}, "NOT MET (thunder failed", "met ("),
        ({"kernels.b": row(4, None, 2)}, "met on the 1 of 2 compared", "met ("),
        ({"models.c": {}, "graphs.c": {}}, "met (", "not measured"),
    ],
)
def test_the_aims(monkeypatch, changes, kernels, models):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.speed import report

    line = report.aims(dict.fromkeys(NAMES, row(4, 3, 2)) | changes, NAMES)
    assert f"on kernels: {kernels}" in line and f"or eager: {models}" in line


@backends.needs("triton-simulated")
def test_a_row_is_measured_and_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    results = tmp_path / "speed.json"
    results.write_text(json.dumps({"kernels.bias_gelu": row(4, 3, 2)}))
    options = ["--device", "cuda", "--tiny", "--quick", "-k", "swiglu", "--results", results]
    command = [sys.executable, "-m", "gpu.simulated", "-m", "benchmarks.speed", *options]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    earlier, measured = json.loads(results.read_text()).values()
    assert earlier == row(4, 3, 2) and measured["thunder"]["step"] > 0
    assert output == results.with_suffix(".md").read_text()
    assert output.splitlines()[-1].startswith("Aims: ")
