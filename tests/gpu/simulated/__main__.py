"""Runs Python on the simulated GPU: python -m gpu.simulated (script.py | -m module) [arguments]"""

import runpy
import sys
from pathlib import Path

from gpu.simulated import install

if sys.argv[1:] in ([], ["-m"]):
    sys.exit(__doc__)
install()
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
