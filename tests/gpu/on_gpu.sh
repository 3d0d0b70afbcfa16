#!/bin/sh
# Runs tests/gpu/on_gpu with the first of the given interpreters that sees a GPU.
# BUDGET is a limit in seconds. Run it from the repository root.
set -eu

export PYTHONPATH="$PWD:$PWD/compiler:$PWD/tests${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
# Dozens of processes start, and each would compile again what is not byte-compiled.
unset PYTHONDONTWRITEBYTECODE

for python in "$@"; do
    if "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" 2>/dev/null; then
        exec "$python" -m gpu.on_gpu ${BUDGET:+--budget "$BUDGET"}
    fi
done
echo "None of these has a torch that sees a GPU: $*. Set GPU_PYTHON to one that does." >&2
exit 1
