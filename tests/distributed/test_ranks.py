"""Each `check_` function of the `on_*.py` files is a test. One launch of two ranks runs all."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CHECKS = [
    f"{file.stem}.{name}"
    for file in sorted(HERE.glob("on_*.py"))
    for name in re.findall(r"(?m)^def (check_\w+)", file.read_text())
]


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    """The outcomes and the output of each rank."""
    folder = tmp_path_factory.mktemp("ranks")
    items = [item for item in request.session.items if item.module is request.module]
    command = [sys.executable, HERE / "ranks.py", folder]
    command += [item.callspec.params["check"] for item in items]
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    shared = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "WORLD_SIZE": "2"}
    processes = []
    try:
        for rank in "01":
            with (folder / f"{rank}.log").open("w") as log:
                environment = {**os.environ, **shared, "RANK": rank}
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for process in processes:
            process.wait(timeout=900)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    files = [(folder / f"{rank}.json", folder / f"{rank}.log") for rank in "01"]
    return [(json.loads(a.read_text()) if a.exists() else {}, b.read_text()) for a, b in files]


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(check, ranks):
    outcomes = [outcomes.get(check, f"did not finish:\n{log[-3000:]}") for outcomes, log in ranks]
    if all(outcome.startswith("skipped") for outcome in outcomes):
        pytest.skip(outcomes[0])
    if any(outcomes):
        texts = [f"rank {rank}: {outcome or 'passed'}" for rank, outcome in enumerate(outcomes)]
        pytest.fail("\n".join(texts), pytrace=False)
