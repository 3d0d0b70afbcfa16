"""Test and measure the GPU executors, with the most informative work first. This installs nothing.

The stages are a smoke test, the table's most telling rows, the other tests and the other rows.
Each result is printed and written when it is known, so a run that is killed loses nothing.
"""

import argparse
import importlib.util
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu.on_gpu.pool import Pool

ROOT = Path(__file__).parents[3]
SMOKE = (
    r"test_workload\[.*(bias_gelu|layer_norm)-backward|test_whole_training_steps"
    r"|test_addresses_that_are_not_aligned|test_inside_the_users_own_graph"
)
# The shares of the budget by which the first two stages must have ended.
SMOKE_ENDS, TELLING_ENDS = 0.2, 0.75
BYTES_A_WORKER = 4 << 30  # of GPU memory
FILES = ("log.txt", "tests.txt", "speed.json", "speed.md")


class Run:
    """`python` and `speed` are the commands that start Python and the benchmark."""

    def __init__(self, out, python, speed, tests, jobs, budget=math.inf):
        self.out, self.python, self.speed, self.tests = out, python, speed, tests
        self.jobs, self.budget, self.start = jobs, budget, time.monotonic()
        out.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            (out / name).unlink(missing_ok=True)

    def write(self, name, text):
        with open(self.out / name, "a", encoding="utf-8") as file:
            print(text, file=file)

    def say(self, text):
        self.write("log.txt", text)
        print(text, flush=True)

    def begin(self, stage, share):
        """Announces a stage, and gives the seconds that it may take."""
        elapsed = time.monotonic() - self.start
        self.say(f"== {stage} (at {elapsed:.0f} s)")
        return share * self.budget - elapsed

    def record(self, test, outcome, seconds, details):
        self.write("tests.txt", f"{outcome:8}{seconds:6.1f} s  {test}")
        if outcome == "failed":
            self.say(f"FAILED {test}\n{details}\n")
        elif outcome == "passed":
            print(f"passed {test}", flush=True)

    def test(self, pool, stage, share, pattern=""):
        pool.run(pattern, self.begin(stage, share))
        self.say(pool.summary())

    def measure(self, stage, share, *options):
        """Whether the benchmark found no fault."""
        seconds = self.begin(stage, share)
        if seconds <= 0:
            self.say("No time is left.")
            return True
        options += ("--results", str(self.out / "speed.json"), "--budget", str(seconds))
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        with subprocess.Popen([*self.speed, *options], **output) as benchmark:
            try:
                for line in benchmark.stdout:
                    self.say(line.rstrip())
            except BaseException:
                benchmark.kill()
                raise
        return benchmark.returncode == 0

    def all_stages(self):
        """Whether nothing failed."""
        with tempfile.TemporaryDirectory() as scratch:
            pool = Pool(self.python, self.tests, self.jobs, Path(scratch), self.record)
            self.test(pool, "Smoke test", SMOKE_ENDS, SMOKE)
            is_broken = pool.counts["failed"] and not pool.counts["passed"]
            if is_broken:
                self.say("No smoke test passed, so nothing will be timed.")
            is_sound = not is_broken and self.measure("Telling rows", TELLING_ENDS, "--telling")
            self.test(pool, "Other tests", 1)
        if not is_broken:
            is_sound &= self.measure("Other rows", 1)
        self.say(f"== Results are in {self.out}\n{pool.summary()}")
        if (table := self.out / "speed.md").exists():
            self.say(table.read_text().splitlines()[-1])
        return is_sound and pool.counts["passed"] > 0 and not pool.counts["failed"]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m gpu.on_gpu", description=__doc__)
    add = parser.add_argument
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="stop after this time")
    add("--out", type=Path, default=os.environ.get("OUT") or ROOT / "build" / "gpu")
    add("--jobs", type=int, metavar="N", help="how many tests run side by side")
    add("--simulated", action="store_true", help="rehearse on the simulated GPU, at tiny sizes")
    args = parser.parse_args()
    if (args.jobs is not None and args.jobs < 1) or not args.budget > 0:
        parser.error("--jobs and --budget must be positive")
    needed = ("torch", "numpy", "triton", "pytest")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        parser.error(f"install these first: {sys.executable} -m pip install {' '.join(missing)}")
    return args


def main():
    started, args = time.monotonic(), parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # Its children go with it.
    python, options = [sys.executable], ["--device", "cuda"]
    if args.simulated:
        from gpu import simulated

        simulated.install()
        python += ["-m", "gpu.simulated"]
        options += ["--tiny", "--quick"]

    import torch

    from thunder_compiler.executors import nvfuser

    if not torch.cuda.is_available():
        sys.exit(f"The torch of {sys.executable} sees no GPU. Set GPU_PYTHON to one that does.")
    gpu, problem = torch.cuda.get_device_properties(0), nvfuser.executor.unavailable()
    backends = "triton-simulated" if args.simulated else "triton" if problem else "triton nvfuser"
    os.environ["THUNDER_MAGIC_BACKENDS"] = backends
    jobs = args.jobs or max(min(os.cpu_count() or 1, gpu.total_memory // BYTES_A_WORKER), 1)
    speed = [*python, "-m", "benchmarks.speed", *options]
    budget = args.budget - (time.monotonic() - started)
    run = Run(args.out, python, speed, [str(ROOT / "tests" / "gpu")], jobs, budget)
    run.say(f"torch {torch.__version__} on {gpu.name}; {jobs} tests at a time")
    if problem:
        run.say(f"nvfuser is NOT tested: {problem}")
    return not run.all_stages()


if __name__ == "__main__":
    sys.exit(main())
