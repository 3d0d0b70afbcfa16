import json
import os
import re
import subprocess
import sys

import pytest

from thunder_magic import doctor


def test_demo(tmp_path):
    command = [sys.executable, "-m", "thunder_magic", "demo"]
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, encoding="utf-8")
    assert re.search(r"^llvm +softmax +4$", output, re.MULTILINE)
    assert "agrees with eager" in output and "eager's speed" in output
    assert "not compiled" not in output and "-m jupyterlab" in output


def test_doctor_compiles_a_function(capsys):
    assert doctor.main() == 0
    assert "compiled for llvm; agrees with eager" in capsys.readouterr().out


def test_doctor_asks_for_no_jupyterlab_in_colab(capsys, monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release-1")
    assert doctor.main() == 0
    output = capsys.readouterr().out
    assert re.search(r"ok +Colab +release-1", output) and "JupyterLab" not in output


def test_doctor_gives_the_remedy_for_a_missing_side_panel(capsys, monkeypatch):
    pytest.importorskip("jupyterlab")
    find = doctor.find_extension
    monkeypatch.setattr(
        doctor, "find_extension", lambda n: None if n == "thunder-magic" else find(n)
    )
    monkeypatch.setenv("PATH", "")
    assert doctor.main() == 0
    assert re.search(r"side panel +not installed: install Node.js", capsys.readouterr().out)


def test_doctor_fails_for_a_disabled_extension(capsys, monkeypatch, tmp_path):
    pytest.importorskip("jupyterlab")
    (tmp_path / "labconfig").mkdir()
    disabled = {"disabledExtensions": {"anywidget": True}}
    (tmp_path / "labconfig" / "page_config.json").write_text(json.dumps(disabled))
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", str(tmp_path))
    assert doctor.main() == 1
    assert "jupyter labextension enable anywidget" in capsys.readouterr().out
