"""The process between the notebook and the ranks: torchrun, listening on loopback only."""

import os
import signal
import socket
import sys
import threading
from pathlib import Path

from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

_LOOPBACK = "127.0.0.1"


def main(folder: Path, nproc: str) -> None:
    threading.Thread(target=_end_with_notebook, args=(os.dup(0),), daemon=True).start()
    # Torchrun's own store would listen on every interface. It shares one that has its port.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    options = {
        "--nproc-per-node": nproc,
        "--master-addr": _LOOPBACK,
        "--master-port": store.port,
        "--local-addr": _LOOPBACK,
        "--log-dir": folder / "torchrun",
    }
    words = [f"{option}={value}" for option, value in options.items()]
    try:
        run.run(run.parse_args([*words, "-m", f"{__package__}.rank", str(folder)]))
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            _note_death(folder / f"{rank}.error", rank, failure.exitcode)
        sys.exit(1)


def _end_with_notebook(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _note_death(file: Path, rank: int, code: int) -> None:
    """Writes an error for a rank that left none. It counts as the first, unless it was SIGTERM."""
    if not file.exists():
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        when = "inf" if code == -signal.SIGTERM else "0"
        file.write_text(f"{when}\nRank {rank} {how}, so all ranks were ended.", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
