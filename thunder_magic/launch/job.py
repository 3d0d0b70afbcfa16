"""The notebook's side: starts the launcher, streams what the ranks print, and gathers reports.

A job is a private folder. It holds the cell, and for each rank its process id, its output, its
reports and its error.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from thunder_magic.report.reporter import Report

CELL = "cell.py"
_IS_RANK = "THUNDER_MAGIC_RANK_OF_CELL"
_POLL = 0.05  # seconds
_GRACE = 3  # seconds between asking the ranks to end and killing them


class RankFailed(RuntimeError):
    """A rank raised or died, and the others have been ended."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the notebook's own frames."""
        return str(self).splitlines()


def is_rank() -> bool:
    """Tells whether this process is one of the ranks of a cell."""
    return _IS_RANK in os.environ


def run_cell(nproc: int, cell: str) -> list[Report]:
    """Run the text of a `%%thunder` cell on `nproc` ranks, and return the reports of all."""
    if not torch.distributed.is_available() or os.name != "posix":
        raise RuntimeError("--nproc needs Linux or macOS, and a torch with torch.distributed")
    with tempfile.TemporaryDirectory(prefix="thunder-magic-") as name:
        folder = Path(name)
        (folder / CELL).write_text(cell, encoding="utf-8")
        log = folder / "launcher.log"
        with contextlib.ExitStack() as stack:
            outputs = [_Output(folder, rank, stack) for rank in range(nproc)]
            launcher = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.launcher", name, str(nproc)],
                env=_environment(nproc),
                stdin=subprocess.PIPE,  # its end tells the launcher that the notebook is gone
                stdout=stack.enter_context(log.open("wb")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.enter_context(launcher)
            stack.callback(_end, launcher, folder)
            while launcher.poll() is None:
                time.sleep(_POLL)
                for output in outputs:
                    output.show()
        if launcher.returncode:
            last_words = log.read_text(encoding="utf-8", errors="replace")
            raise RankFailed(_cause(folder) or f"torch's launcher failed:\n{last_words}")
        return [report for rank in range(nproc) for report in _reports(folder, rank)]


def _environment(nproc: int) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // nproc, 1))}
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    fixed = {
        _IS_RANK: "1",
        "MPLBACKEND": "agg",  # the notebook's backend needs its kernel
        "PYTHONIOENCODING": "utf-8",
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
    }
    return {**defaults, **os.environ, **fixed}


class _Output:
    """Prints what one rank writes, in whole lines."""

    def __init__(self, folder: Path, rank: int, stack: contextlib.ExitStack) -> None:
        self._file = stack.enter_context((folder / f"{rank}.log").open("w+b"))
        self._rank, self._unfinished = rank, b""
        stack.callback(self.show, last=True)

    def show(self, last: bool = False) -> None:
        *lines, self._unfinished = (self._unfinished + self._file.read()).split(b"\n")
        if last and self._unfinished:
            lines.append(self._unfinished)
        for line in lines:
            text = line.decode(errors="replace").rstrip("\r").rpartition("\r")[2]
            print(f"[rank {self._rank}] {text}", flush=True)


def _end(launcher: subprocess.Popen[bytes], folder: Path) -> None:
    """The launcher ends its ranks when asked. A stubborn rank, or a second interrupt, kills all."""
    launcher.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        if launcher.wait(_GRACE) >= 0:
            return
    for file in folder.glob("*.pid"):
        with contextlib.suppress(OSError, ValueError):
            os.killpg(int(file.read_text()), signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        launcher.wait(_GRACE)
    launcher.kill()


def _cause(folder: Path) -> str:
    """Returns the earliest error of any rank. Later ones only say that a peer has gone."""
    errors = [file.read_text(encoding="utf-8").partition("\n") for file in folder.glob("*.error")]
    return min(errors, key=lambda error: float(error[0]))[2] if errors else ""


def _reports(folder: Path, rank: int) -> list[Report]:
    file = folder / f"{rank}.reports"
    reports: list[Report] = pickle.loads(file.read_bytes()) if file.exists() else []
    for report in reports:
        report.summary["name"] = f"rank {rank}: {report.summary['name']}"
    return reports
