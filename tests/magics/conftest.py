import atexit
import sys

import pytest

pytest.importorskip("IPython")

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class Terminal:
    """An IPython shell with the extension loaded, whose cells return what they print."""

    def __init__(self, shell, capsys):
        self.shell, self.names, self._capsys = shell, shell.user_ns, capsys
        self.result = None

    def attempt(self, source):
        self.result = self.shell.run_cell(source, store_history=True)
        return "".join(self._capsys.readouterr())

    def run(self, source):
        output = self.attempt(source)
        assert self.result.success, output
        return output

    def fail(self, source):
        output = self.attempt(source)
        assert not self.result.success, output
        return output

    def value(self, source):
        self.run(source)
        return self.result.result


@pytest.fixture
def terminal(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.chdir(tmp_path)
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
        shell = InteractiveShell.instance(config=config)
        terminal = Terminal(shell, capsys)
        terminal.run("import torch, thunder_magic as thunder\n%load_ext thunder_magic")
        terminal.run("from torch import nn\nx = torch.randn(64, 64)")
        yield terminal
        shell.extension_manager.unload_extension("thunder_magic")
        shell.reset()
        shell.cleanup()
        atexit.unregister(shell.atexit_operations)  # It would collect garbage again for each shell.
        InteractiveShell.clear_instance()
