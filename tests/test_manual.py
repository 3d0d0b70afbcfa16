"""The manual's examples run and print what it shows, and its links lead somewhere."""

import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _text(page):
    return page.read_text(encoding="utf-8")


def _examples(page):
    """Each block of Python, with the block of text that follows it as its output, if any.

    A block that cannot run by itself, such as a fragment, is fenced as `py`.
    """
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, _text(page), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_in_order(page, shell, capsys):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for example, shown in [("import torch, thunder_magic as thunder", ""), *_examples(page)]:
        shell.run_cell(example).raise_error()
        printed = capsys.readouterr().out
        assert not shown or doctest.OutputChecker().check_output(shown, printed, flags), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", _text(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
