"""Installs the project into a fresh environment outside the checkout, and uses it in JupyterLab.

This takes minutes and needs the package registries, so only `make test-wheel` and
`make test-install` run it.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browser.lab import Lab, Server, inspector, view

CHECKOUT = Path(__file__).parents[2]
TORCH = "torch==" + importlib.metadata.version("torch").partition("+")[0]
CELLS = [
    "import sys, torch, thunder_magic\n%load_ext thunder_magic\n"
    "thunder_magic.__file__.startswith(sys.prefix)",
    "%%thunder\ndef gate(x):\n    return x.sigmoid() * x\n\ngate(torch.randn(64, 64));",
]


def run(*command, cwd, **environment):
    environment = {**os.environ, "PYTHONPATH": "", **environment}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """The wheel is built from the source archive, which therefore has to be complete."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT, cwd=folder)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def without_node(tmp_path_factory):
    """A PATH that has git, and no npm."""
    folder = tmp_path_factory.mktemp("bin")
    for program in ("git", "sh", "uname"):
        (folder / program).symlink_to(shutil.which(program))
    return str(folder)


@pytest.mark.parametrize(
    ("source", "node", "side_panel"),
    [("wheel", False, True), ("sdist", False, True), ("git", True, True), ("git", False, False)],
)
def test_install(source, node, side_panel, archives, environment, without_node, browser, tmp_path):
    python = environment / "bin" / "python"
    path = os.environ["PATH"] if node else without_node
    # An older pip takes a git URL after `@` only if it has a host.
    url = f"git+file://localhost{CHECKOUT}" if source == "git" else archives[source].as_uri()
    run(python, "-m", "pip", "uninstall", "--yes", "thunder-magic", cwd=tmp_path)
    install = ["install", "--verbose", "--no-compile", f"thunder-magic[lab] @ {url}", TORCH]
    log = run(python, "-m", "pip", *install, cwd=tmp_path, PATH=path)
    diagnosis = run(python, "-m", "thunder_magic", "doctor", cwd=tmp_path, PATH=path)
    assert ("without JupyterLab's side panel" in log) is not side_panel
    assert ("install Node.js" in diagnosis) is not side_panel

    server = Server(tmp_path / "home", python=python)
    try:
        server.write("installed.ipynb", CELLS)
        lab = Lab(browser, server, "installed.ipynb")
        expect(lab.run(0).locator(".jp-OutputArea-output")).to_have_text("True")
        gate = inspector(lab.run(1), "gate")
        expect(gate).to_contain_text("llvm 100%")
        expect(view(gate, "Graph").locator(".tm-fusion-box")).to_be_visible()
        lab.add("gate(torch.randn(64, 64));")
        expect(gate).to_contain_text("1 hit")
        expect(gate.get_by_role("tabpanel", name="Graph")).to_be_visible()
        if side_panel:
            gate.get_by_label("Open the side panel").click()
            expect(lab.page.locator("#thunder-magic-side")).to_contain_text("x.sigmoid()")
        lab.close()
    finally:
        server.close()
