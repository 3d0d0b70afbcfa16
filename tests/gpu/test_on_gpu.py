"""The runner of `make test-gpu`, on stand-ins for the tests and for the benchmark."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpu import backends

pytestmark = backends.needs("nvfuser-meaning")  # Any backend would do, and once is enough.

RUN = """
import sys
from pathlib import Path
from gpu.on_gpu.__main__ import Run

python, budget = [sys.executable], float(sys.argv[1])
run = Run(Path("out"), python, [*python, "speed.py"], ["test_it.py"], 2, budget)
sys.exit(not run.all_stages())
"""
SPEED = """
import sys
from pathlib import Path

row = "telling row" if "--telling" in sys.argv else "other row"
Path(sys.argv[sys.argv.index("--results") + 1]).with_suffix(".md").write_text(f"Aims after {row}")
print(row)
"""
TESTS = """
import os, time, pytest

def test_ordinary(): pass
def test_whole_training_steps(): pass
"""
SLOW = "def test_slow():\n    open('pid', 'w').write(str(os.getpid())); time.sleep(60)"


@pytest.fixture
def start(tmp_path):
    def start(tests, budget="inf"):
        (tmp_path / "speed.py").write_text(SPEED)
        (tmp_path / "test_it.py").write_text(tests)
        path = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-c", RUN, budget]
        return subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | path, stdout=subprocess.PIPE, text=True
        )

    return start


def outcomes(folder):
    lines = (folder / "out" / "tests.txt").read_text().splitlines()
    return sorted((line.rpartition("::")[2], line.split()[0]) for line in lines)


def test_the_stages_come_in_order(start, tmp_path):
    run = start(TESTS)
    output = run.communicate()[0]
    marks = ("::test_whole_training_steps", "\ntelling row", "::test_ordinary", "\nother row")
    assert sorted(marks, key=output.index) == list(marks)
    assert output.endswith("Tests: 2 passed\nAims after other row\n") and run.returncode == 0
    assert (tmp_path / "out" / "log.txt").read_text().endswith("Aims after other row\n")


def test_a_crash_costs_one_test(start, tmp_path):
    crashes = "@pytest.mark.parametrize('n', range(3))\ndef test_crash(n): os._exit(9)\n"
    run = start(f"{TESTS}{crashes}def test_wrong(): assert 1 + 1 == 3")
    output = run.communicate()[0]
    assert "status 9" in output and "assert (1 + 1) == 3" in output and run.returncode == 1
    assert outcomes(tmp_path) == [
        *((f"test_crash[{n}]", "failed") for n in range(3)),
        ("test_ordinary", "passed"),
        ("test_whole_training_steps", "passed"),
        ("test_wrong", "failed"),
    ]


def test_a_fault_that_shows_later_fails_its_own_test_only(start, tmp_path):
    faulty = (
        "def test_faulty():\n    torch = sys.modules['torch'] = mock.Mock()\n"
        "    torch.cuda.synchronize.side_effect = RuntimeError('illegal address')\n"
    )
    others = "@pytest.mark.parametrize('n', range(9))\ndef test_later(n): time.sleep(0.05)"
    output = start(f"import sys\nfrom unittest import mock{TESTS}{faulty}{others}").communicate()[0]
    assert "FAILED test_it.py::test_faulty\nillegal address" in output
    assert "Tests: 11 passed, 1 failed" in output


@pytest.mark.parametrize("tests", ["def test_whole_training_steps(): 1 / 0", "import nonsense"])
def test_nothing_is_timed_if_no_smoke_test_passes(start, tests):
    run = start(tests)
    output = run.communicate()[0]
    assert "Error" in output and " row" not in output and run.returncode == 1


def test_results_survive_a_kill(start, tmp_path):
    with start(TESTS + SLOW) as run:
        next(line for line in run.stdout if "::test_ordinary" in line)
        while not ((tmp_path / "pid").exists() and (tmp_path / "pid").read_text()):
            assert run.poll() is None
        run.kill()
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert [outcome for _, outcome in outcomes(tmp_path)] == ["passed", "passed"]
    assert "telling row" in (tmp_path / "out" / "log.txt").read_text()


def test_the_budget_ends_the_run(start, tmp_path):
    run = start(TESTS + SLOW, budget="3")
    output = run.communicate(timeout=40)[0]
    assert "No time is left" in output and "other row" not in output
