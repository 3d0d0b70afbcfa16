"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _text(page):
    return page.read_text(encoding="utf-8")


def _examples(page):
    """A block that cannot run by itself, such as a fragment, is fenced as `py`."""
    return re.findall(r"^```python\n(.*?)^```", _text(page), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_in_order(page, shell):
    for example in ("import torch, thunder_magic as thunder", *_examples(page)):
        shell.run_cell(example).raise_error()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", _text(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
