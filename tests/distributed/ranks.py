"""Runs the checks of this folder on one rank, and writes down how each has gone.

`ranks.py FOLDER [WORD ...]` runs those whose names hold one of the words, or else all.
"""

import datetime
import importlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import thunder_magic as thunder


def checks():
    for file in sorted(Path(__file__).parent.glob("on_*.py")):
        for name, check in list(vars(importlib.import_module(file.stem)).items()):
            if name.startswith("check_"):
                yield f"{file.stem}.{name}", check


def main(folder, words):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(folder / "store"), size)
    patience = datetime.timedelta(seconds=120)
    store.set_timeout(patience)
    warnings.simplefilter("error", thunder.ThunderWarning)
    outcomes, is_fresh = {}, False
    for name, check in checks():
        if words and not any(word in name for word in words):
            continue
        if not is_fresh:
            own = dist.PrefixStore(name, store)
            dist.init_process_group("gloo", store=own, rank=rank, world_size=size, timeout=patience)
        torch.manual_seed(0)
        try:
            check()
            outcomes[name] = ""
        except pytest.skip.Exception as skipped:
            outcomes[name] = f"skipped, as {skipped}"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        print(f"rank {rank}: {name}: {outcomes[name] or 'passed'}", flush=True)
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
        store.set(f"{name}/{rank}", outcomes[name][:1])
        # After a failure the ranks may be out of step, and need a new group.
        is_fresh = not any(store.get(f"{name}/{other}") for other in range(size))
        if not is_fresh:
            dist.destroy_process_group()
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
