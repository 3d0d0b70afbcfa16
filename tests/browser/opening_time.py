"""Times the inspector's views on a trace of 10,000 operations: `make time-inspector`."""

import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import thunder_magic as thunder
from browser.lab import launch

_TIME = """async (view) => {
    const start = performance.now();
    if (view) [...document.querySelectorAll("[role=tab]")].find(t => t.textContent == view).click();
    else JSON.parse(document.getElementById("report").textContent);
    await new Promise(painted => requestAnimationFrame(() => setTimeout(painted)));
    return performance.now() - start;
}"""


@thunder.jit
def long(x, w):
    for _ in range(2000):
        x = (torch.tanh(x @ w) * 0.5 + x).sin()
    return x


def main():
    long(torch.randn(8, 16), torch.randn(16, 16))
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page = launch(playwright).new_page()
        page.goto(thunder.export(Path(folder, "long.html"), long).as_uri())
        print(" ".join(page.locator(".tm-toggle").inner_text().split()))
        for view in ("", "Passes", "Claims", "Graph", "History", "Source"):
            print(f"{view or 'parsing':<8}{page.evaluate(_TIME, view):6.0f} ms")


if __name__ == "__main__":
    main()
