"""`%%thunder --nproc`, with real ranks under torch's launcher."""

import os
import re
import subprocess
import sys
import time

import pytest

from thunder_magic.launch import RankFailed, run_cell

pytest.importorskip("IPython")  # each rank runs its cell in a shell

BEGIN = """%%thunder --nproc 2
import os, signal, time, torch
import torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
print("process", os.getpid())
dist.barrier()
"""


def is_running(process):
    """One that has ended may stay listed for as long as it has no parent to collect it."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", process], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def assert_all_ended(output, within=0):
    processes = re.findall(r"\[rank \d\] process (\d+)", output)
    assert len(processes) == 2
    deadline = time.monotonic() + within
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_each_rank_prints_and_reports(capsys):
    cell = """
def mean(x):
    total = x.sin() + rank
    dist.all_reduce(total)
    return total / 2

for _ in range(3):
    y = mean(torch.zeros(4))
print(y.tolist(), os.environ["MASTER_ADDR"])
os.write(2, "from below Python, \\xe9, unfinished".encode())
"""
    reports = run_cell(2, BEGIN + cell)
    output = capsys.readouterr().out
    for rank, report in zip((0, 1), reports, strict=True):
        assert f"[rank {rank}] [0.5, 0.5, 0.5, 0.5] 127.0.0.1\n" in output
        assert f"[rank {rank}] from below Python, é, unfinished\n" in output
        assert (report.summary["name"], report.summary["hits"]) == (f"rank {rank}: mean", 2)
        assert "all_reduce" in [claim["op"] for claim in report.current["claims"]]
    assert_all_ended(output)


def test_an_error_ends_all_and_shows_its_line(capsys):
    with pytest.raises(RankFailed) as failure:
        run_cell(2, BEGIN + "if rank == 1:\n    print(of_another_cell)\ndist.barrier()\n")
    text = str(failure.value)
    assert text.startswith("Rank 1 failed")
    for expected in ("print(of_another_cell)", "NameError", "sees nothing of other cells"):
        assert expected in text
    assert_all_ended(capsys.readouterr().out)


def test_a_death_is_the_cause_and_not_the_error_that_follows(capsys):
    with pytest.raises(RankFailed, match="Rank 1 was killed by SIGKILL"):
        run_cell(2, BEGIN + "if rank:\n    os.kill(os.getpid(), signal.SIGKILL)\ndist.barrier()\n")
    assert_all_ended(capsys.readouterr().out)


class Interrupting:
    """Stands for a user who interrupts on seeing a line."""

    def __init__(self, line):
        self.line, self.text = line, ""

    def write(self, text):
        self.text += text

    def flush(self):
        if self.line and self.text.count(self.line) == 2:
            self.line = ""
            raise KeyboardInterrupt


def test_output_streams_and_an_interrupt_ends_all(monkeypatch):
    cell = """
if rank:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("waiting")
time.sleep(600)
"""
    monkeypatch.setattr(sys, "stdout", output := Interrupting("waiting"))
    with pytest.raises(KeyboardInterrupt):
        run_cell(2, BEGIN + cell)
    assert_all_ended(output.text)


def test_the_ranks_end_when_the_kernel_dies(tmp_path):
    script = f"from thunder_magic.launch import run_cell; run_cell(2, {BEGIN + 'time.sleep(90)'!r})"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as kernel:
        lines = (line for line in kernel.stdout if "] process" in line)
        output = next(lines) + next(lines)
        kernel.kill()
    assert_all_ended(output, within=60)
