"""Time workloads eagerly, under torch.compile and under thunder-magic, and print a table.

Each workload runs in a process of its own, with empty compiler caches. The exit status is 1 if
thunder-magic fails on one, or differs from eager.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.speed import fields, kernels, models, report
from benchmarks.speed.measure import COMPILERS, OURS, PEER, measure

WORKLOADS = {
    f"{module.__name__.rpartition('.')[2]}.{make.__name__}": make
    for module in (kernels, fields, models)
    for make in module.WORKLOADS
}


def in_new_process(name: str) -> report.Row:
    with tempfile.TemporaryDirectory() as cache:
        caches = ["THUNDER_MAGIC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.speed", *sys.argv[1:], "--child", name],
            env=os.environ | dict.fromkeys(caches, cache),
            capture_output=True,
            text=True,
        )
    if done.returncode:
        return {OURS: {"error": f"exit status {done.returncode}: {done.stderr.strip()[-300:]}"}}
    return json.loads(done.stdout.splitlines()[-1])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="only workloads with this in their name"
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--quick", action="store_true", help="leave torch.compile out")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw a chart (needs matplotlib)"
    )
    parser.add_argument("--page", type=Path, metavar="FILE", help="replace the tables of this page")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not any(args.k in name for name in WORKLOADS):
        parser.error(f"no workload has {args.k!r} in its name; there are {', '.join(WORKLOADS)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if args.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    if args.page and not (args.page.is_file() and report.END in args.page.read_text()):
        parser.error(f"{args.page} must hold the lines {report.START} and {report.END}")
    return args


def main() -> int:
    args = parse_arguments()
    if args.child:
        if args.device != "cpu":
            torch.set_default_device(args.device)
        compilers = [name for name in COMPILERS if name != PEER or not args.quick]
        print(json.dumps(measure(WORKLOADS[args.child], compilers)))
        return 0
    if not models.WORKLOADS:
        print("The models are left out, because transformers is not installed.", file=sys.stderr)
    print(report.HEADER)
    rows = {}
    for name in (name for name in WORKLOADS if args.k in name):
        rows[name] = in_new_process(name)
        print(report.line(name, rows[name]), flush=True)
        for compiler, result in rows[name].items():
            if "error" in result:
                print(f"{name} under {compiler}: {result['error']}", file=sys.stderr)
    print("\n" + report.summary(rows, args.device))
    if args.page:
        report.update_page(args.page, rows, args.device)
    if args.chart:
        report.draw(args.chart, rows)
    return any("error" in row[OURS] for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
