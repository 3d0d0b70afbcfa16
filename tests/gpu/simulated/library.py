"""Builds the device's C++ library once for each source and release of torch, and loads it."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

_SOURCES = Path(__file__).with_name("native")
_CACHE = Path(__file__).parents[3] / "build" / "simulated-gpu"


@functools.cache
def load():
    spec = importlib.util.spec_from_file_location("device", _built())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _built():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    # With the driver's name, this library is what `ctypes.CDLL("libcuda.so.1")` finds.
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O0", "-w", "-shared", "-fPIC"]
    command += [f"-I{torch}/include", f"-I{sysconfig.get_path('include')}"]
    command += [str(_SOURCES / "module.cpp"), f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    command += [f"-Wl,-rpath,{torch}/lib", "-Wl,-soname,libcuda.so.1"]
    sources = [path.read_text() for path in sorted(_SOURCES.iterdir())]
    key = repr([command, sources, importlib.metadata.version("torch")])
    path = _CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with open(_CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                subprocess.run([*command, "-o", _CACHE / "partial"], check=True)
                (_CACHE / "partial").rename(path)
    return path
