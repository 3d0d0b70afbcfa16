#!/bin/sh
# Builds the environment that nvFuser's last wheel needs: Python 3.12 and a CUDA build of torch 2.10.
# The project is not installed into it; the make targets put the checkout on PYTHONPATH.
set -eu

venv=${1:-.venv-gpu}
needed_gb=10
packages="torch==2.10.0 nvfuser-cu128-torch210 numpy llvmlite pytest hypothesis"

if [ "$(cat "$venv/packages" 2>/dev/null)" = "$packages" ]; then
    exit 0
fi

free_gb=$(df -Pk "$(dirname "$venv")" | awk 'NR == 2 { print int($4 / 1048576) }')
if [ "$free_gb" -lt "$needed_gb" ]; then
    echo "$venv needs $needed_gb GB of disk, and $free_gb GB are free." >&2
    exit 3
fi

python=${PYTHON312:-python3.12}
if ! "$python" -c "" 2>/dev/null && command -v pyenv >/dev/null; then
    python=$(ls -d "$(pyenv root)"/versions/3.12*/bin/python 2>/dev/null | tail -n 1)
fi
if ! "$python" -c "import sys; sys.exit(sys.version_info[:2] != (3, 12))" 2>/dev/null; then
    echo "nvFuser's wheel needs Python 3.12. Install it, or set PYTHON312 to its path." >&2
    exit 1
fi

"$python" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --no-compile --no-cache-dir $packages
echo "$packages" >"$venv/packages"
