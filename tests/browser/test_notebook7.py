import pytest
from playwright.sync_api import expect

from browser.lab import Lab, Server, inspector, view

CELLS = [
    "import torch\n%load_ext thunder_magic",
    "%%thunder\ndef gate(x):\n    return x.sigmoid() * x\n\ngate(torch.randn(64, 64));",
]


def test_the_panels_work_in_notebook_7(browser, tmp_path, request):
    pytest.importorskip("notebook")
    server = Server(tmp_path, "notebook")
    request.addfinalizer(server.close)
    server.write("seven.ipynb", CELLS)
    lab = Lab(browser, server, "seven.ipynb")
    lab.run(0)
    gate = inspector(lab.run(1), "gate")
    expect(view(gate, "Claims")).to_contain_text("sigmoid")
    expect(gate.get_by_label("Open wide")).to_be_hidden()
    gate.get_by_label("Open the side panel").click()
    side = inspector(lab.page.locator("#thunder-magic-side"), "gate")
    expect(side.get_by_role("tabpanel")).to_contain_text("x.sigmoid()")
    expect(side.get_by_role("tab", name="Measure")).to_be_in_viewport(ratio=1)
    lab.close()
