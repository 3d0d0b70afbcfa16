#!/bin/sh
# Builds an environment with Colab's versions, and lists its packages in the file `frozen`.
# One whose packages are no longer those is built anew.
set -eu

venv=${1:-.venv-colab}
needed_gb=8
requirements=tests/colab/requirements.txt

freeze() {
    "$venv/bin/python" -m pip list --format=freeze --exclude thunder-magic
}

if cmp -s "$requirements" "$venv/requirements.txt" && freeze | cmp -s - "$venv/frozen"; then
    exit 0
fi

free_gb=$(df -Pk "$(dirname "$venv")" | awk 'NR == 2 { print int($4 / 1048576) }')
if [ "$free_gb" -lt "$needed_gb" ]; then
    echo "$venv needs $needed_gb GB of disk, and $free_gb GB are free." >&2
    exit 3
fi

python=${PYTHON313:-python3.13}
if ! "$python" -c "" 2>/dev/null && command -v pyenv >/dev/null; then
    python=$(ls -d "$(pyenv root)"/versions/3.13*/bin/python 2>/dev/null | tail -n 1)
fi
if ! "$python" -c "import sys; sys.exit(sys.version_info[:2] != (3, 13))" 2>/dev/null; then
    echo "Colab has Python 3.13. Install it, or set PYTHON313 to its path." >&2
    exit 1
fi

if [ -e "$venv/pyvenv.cfg" ]; then
    rm -r "$venv"
fi
"$python" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --no-compile --no-cache-dir -r "$requirements"
freeze >"$venv/frozen"
cp "$requirements" "$venv/requirements.txt"
