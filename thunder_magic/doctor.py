"""`python -m thunder_magic doctor`: the installation's state, and the remedy for each fault."""

import importlib.metadata
import json
import os
import platform
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from thunder_compiler.executors import registry
from thunder_magic.api import claims, jit
from thunder_magic.report.text import table


class Finding(NamedTuple):
    """A `note` is about something optional. A `problem` makes the command fail."""

    level: Literal["ok", "note", "problem"]
    subject: str
    text: str


def executor_lines() -> list[str]:
    return table([finding[1:] for finding in _executors()])


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    yield Finding("ok", "Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("ok", "thunder-magic", _version("thunder-magic") or "not installed by pip")
    for package in ("torch", "llvmlite", "ipython", "ipywidgets", "anywidget"):
        if version := _version(package):
            yield Finding("ok", package, version)
        else:
            yield Finding("problem", package, f"not installed: pip install {package}")


def _devices() -> Iterator[Finding]:
    features = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    yield Finding("ok", "cpu", f"{features}, {torch.get_num_threads()} threads")
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            size = f"{gpu.total_memory / 2**30:.0f} GiB"
            yield Finding("ok", f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}")
    elif torch.version.cuda:
        yield Finding("note", "cuda", "no GPU found. If there is one, check it with nvidia-smi.")
    else:
        yield Finding("note", "cuda", "this torch has no CUDA. For a GPU, install a CUDA build.")


def _executors() -> Iterator[Finding]:
    default = [executor.name for executor in registry.resolve(None)]
    for executor in registry.known():
        if problem := executor.unavailable():
            yield Finding("note", executor.name, f"not available: {problem}")
        elif executor.name in default:
            yield Finding("ok", executor.name, "available, used by default")
        else:
            yield Finding("ok", executor.name, f"available with --executors {executor.name}")


def _trial() -> Iterator[Finding]:
    """Compile a small function on each device."""

    def gate(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (torch.nn.functional.silu(a) * b).sum(-1)

    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        a = torch.linspace(-2, 2, 2**16, device=device).reshape(64, -1)
        jitted = jit(gate, strict=True)
        try:
            with warnings.catch_warnings(action="error"):
                jitted(a, a + 1)
                torch.testing.assert_close(jitted(a, a + 1), gate(a, a + 1), rtol=1e-4, atol=1e-4)
        except Exception as error:
            yield Finding("problem", device, f"{error!r}. Please report this, with this output.")
            continue
        used = sorted({claim.executor for claim in claims(jitted)})
        yield Finding("ok", device, f"compiled for {', '.join(used)}; agrees with eager")


def find_extension(name: str) -> Path | None:
    from jupyter_core.paths import jupyter_path

    folders = (Path(folder, name) for folder in jupyter_path("labextensions"))
    return next((folder for folder in folders if (folder / "package.json").is_file()), None)


def _jupyter() -> Iterator[Finding]:
    if release := os.environ.get("COLAB_RELEASE_TAG"):
        yield Finding("ok", "Colab", f"{release}; it shows panels under cells, and no side panel")
        return
    lab = _version("jupyterlab")
    if lab is None:
        remedy = "pip install jupyterlab, or install thunder-magic in the server's environment too"
        yield Finding("note", "JupyterLab", f"not in this environment: {remedy}")
        return
    if not lab.startswith("4."):
        yield Finding("problem", "JupyterLab", f"{lab}, but needs 4: pip install 'jupyterlab==4.*'")
        return
    yield Finding("ok", "JupyterLab", lab)
    from jupyterlab_server.config import get_static_page_config

    disabled = get_static_page_config(level="all").get("disabledExtensions", {})
    node = "" if shutil.which("npm") else "install Node.js 20.19 or later, and then "
    extensions = (
        ("widgets", "@jupyter-widgets/jupyterlab-manager", "pip install jupyterlab_widgets"),
        ("anywidget", "anywidget", "pip install --force-reinstall --no-deps anywidget"),
        ("side panel", "thunder-magic", f"{node}install thunder-magic again"),
    )
    for subject, name, remedy in extensions:
        folder = find_extension(name)
        if folder is None:
            level: Literal["note", "problem"] = "note" if name == "thunder-magic" else "problem"
            yield Finding(level, subject, f"not installed: {remedy}")
        elif disabled.get(name):
            yield Finding("problem", subject, f"disabled: jupyter labextension enable {name}")
        else:
            version = json.loads((folder / "package.json").read_text(encoding="utf-8"))["version"]
            yield Finding("ok", subject, f"{version}, enabled")


def main() -> int:
    sections = {
        "Versions": _versions,
        "Devices": _devices,
        "Executors": _executors,
        "Trial": _trial,
        "Jupyter": _jupyter,
    }
    problems = 0
    for title, examine in sections.items():
        print(title)
        for level, subject, text in examine():
            print(f"  {level:<8}{subject:<15}{text}")
            problems += level == "problem"
        sys.stdout.flush()
    print(f"{problems} to fix." if problems else "No problems found.")
    return 1 if problems else 0
