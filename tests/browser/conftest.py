import os

import pytest

sync_api = pytest.importorskip("playwright.sync_api", reason="the browser tests need Playwright")
pytest.importorskip("jupyterlab", reason="the browser tests need JupyterLab")

from browser import lab as harness  # noqa: E402

sync_api.expect.set_options(timeout=harness.PATIENCE * 1000)


@pytest.fixture(scope="package")
def browser():
    if problem := harness.what_is_missing():
        (pytest.fail if os.environ.get("THUNDER_MAGIC_NEED_BROWSER") else pytest.skip)(problem)
    with sync_api.sync_playwright() as playwright:
        yield harness.launch(playwright)


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    server = harness.Server(tmp_path_factory.mktemp("lab"))
    yield server
    server.close()


@pytest.fixture(scope="module")
def lab(browser, server, request):
    """A page on a notebook of the module's `CELLS`, none of which has run."""
    name = request.path.stem + ".ipynb"
    server.write(name, request.module.CELLS)
    lab = harness.Lab(browser, server, name)
    yield lab
    lab.close()
