"""The build hook that puts the JupyterLab extension into wheels and source archives.

The bundle is rebuilt when its sources have changed. Without Node, and in Colab, it is left out.
"""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
BUNDLE = HERE / "dist"
STAMP = BUNDLE / "sources.sha256"
SOURCES = ("package.json", "package-lock.json", "tsconfig.json", "src/*", "style/*")


def sources_digest() -> str:
    files = sorted(file for pattern in SOURCES for file in HERE.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def build_bundle() -> str | None:
    """Bring the bundle up to date, or say why that is not possible."""
    digest = sources_digest()
    if STAMP.exists() and STAMP.read_text() == digest:
        return None
    shutil.rmtree(BUNDLE, ignore_errors=True)
    npm = shutil.which("npm")
    if npm is None:
        return "npm was not found"
    installed = HERE / "node_modules" / ".package-lock.json"
    locked = (HERE / "package-lock.json").stat().st_mtime
    steps = [] if installed.exists() and installed.stat().st_mtime >= locked else [["ci"]]
    for step in [*steps, ["run", "build"]]:
        if subprocess.run([npm, *step], cwd=HERE, check=False).returncode:
            return f"`npm {' '.join(step)}` failed"
    STAMP.write_text(digest)
    return None


class LabExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if os.environ.get("COLAB_RELEASE_TAG"):
            return  # Colab is not JupyterLab, so the build would only make the install slow.
        if problem := build_bundle():
            self.app.display_warning(
                f"thunder-magic is built without JupyterLab's side panel, because {problem}. "
                "The magics and the panels under cells work. For the side panel, install "
                "Node.js 20.19 or later and then install thunder-magic again."
            )
        elif self.target_name == "wheel":
            build_data["shared_data"][str(BUNDLE)] = "share/jupyter/labextensions/thunder-magic"
