#!/bin/sh
# Tests and measures the GPU executors with the first of the given interpreters that sees a GPU.
# It installs nothing. Run it from the repository root.
set -eu

export PYTHONPATH="$PWD:$PWD/compiler${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

python=
for candidate in "$@"; do
    if "$candidate" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" 2>/dev/null; then
        python=$candidate
        break
    fi
done
if [ -z "$python" ]; then
    echo "None of these has a torch that sees a GPU: $*. Set GPU_PYTHON to one that does." >&2
    exit 1
fi

backends=$("$python" - <<'PYTHON'
import importlib.util
import sys

needed = ["numpy", "llvmlite", "triton", "pytest", "hypothesis"]
if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
    sys.exit(f"Install these first: {sys.executable} -m pip install {' '.join(missing)}")

import torch

from thunder_compiler.executors import nvfuser

print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", file=sys.stderr)
if problem := nvfuser.executor.unavailable():
    print(f"nvfuser is NOT tested: {problem}", file=sys.stderr)
print("triton" if problem else "triton nvfuser")
PYTHON
)

# The backends compile most of the time, so they run side by side.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
jobs=
for backend in $backends; do
    THUNDER_MAGIC_BACKENDS=$backend "$python" -m pytest -q -p no:cacheprovider tests/gpu \
        >"$scratch/$backend" 2>&1 &
    jobs="$jobs $!"
done
status=0
for job in $jobs; do
    wait "$job" || status=1
done
for backend in $backends; do
    echo "== $backend, against eager"
    cat "$scratch/$backend"
done

echo "== Speed"
"$python" -m benchmarks.speed --device cuda || status=1
exit "$status"
