"""Takes the README's picture from the quickstart's GPT block: `make screenshot`."""

import sys
import tempfile
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

from browser.lab import Lab, Server, inspector, launch, view

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb"


def take(lab, file):
    lab.command("application:toggle-left-area")
    for index in range(4):
        lab.run(index)
    lab.command("thunder-magic:show")
    lab.page.evaluate("jupyterapp.shell._hsplitPanel.setRelativeSizes([0, 0.69, 0.31])")
    block = inspector(lab.cell(2), "Block.forward")
    view(block, "Passes").get_by_label("Trace", exact=True).evaluate("n => n.scrollTo(0, 60)")
    side = lab.page.locator("#thunder-magic-side")
    view(inspector(side, "Block.forward"), "Graph")
    lab.on_notebook("notebook.content.activeCellIndex = 2")
    lab.cell(2).evaluate("node => node.scrollIntoView()")
    lab.page.mouse.move(0, 0)
    lab.page.wait_for_timeout(1000)
    lab.page.screenshot(path=file)


def main(file):
    cells = [c.source for c in nbformat.read(QUICKSTART, 4).cells if c.cell_type == "code"]
    gate, block, others = (source for source in cells[:7] if source.startswith("%%thunder"))
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        server = Server(Path(home))
        try:
            server.write("quickstart.ipynb", [cells[0], gate, block, f"{others}\nblock(x);"])
            size = {"viewport": {"width": 1440, "height": 1120}, "device_scale_factor": 1.5}
            take(Lab(launch(playwright), server, "quickstart.ipynb", **size), file)
        finally:
            server.close()


if __name__ == "__main__":
    main(sys.argv[1])
