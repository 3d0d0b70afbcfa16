"""Finds the functions around lines of source."""

import inspect
import linecache
import re
import textwrap
import tokenize
from collections.abc import Iterable
from typing import Any

from thunder_compiler.ir import Source
from thunder_magic.report.model import Line, Listing

_CLASS = re.compile(r"\s*class\s+(\w+)")


def line_of(source: Source) -> Line:
    return Line(file=source.file, line=source.line, function=source.function, text=source.text)


def definition_of(function: Any) -> Source | None:
    """Finds the `def` line of a function, a module's `forward`, or an object's `__call__`."""
    if not inspect.isroutine(function):
        function = getattr(function, "forward", None) or type(function).__call__
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    lines = linecache.getlines(code.co_filename)
    header = _header(code.co_name)
    below = range(code.co_firstlineno, len(lines) + 1)  # decorators come first
    first = next((n for n in below if header.match(lines[n - 1])), code.co_firstlineno)
    return Source.at(code.co_filename, first, code.co_name)


def covers(listing: Listing, file: str, line: int) -> bool:
    return listing["file"] == file and 0 <= line - listing["first"] < len(listing["lines"])


def listings_for(sources: Iterable[Source]) -> list[Listing]:
    """Returns the functions that hold these lines, each once, in the order of first mention."""
    listings: list[Listing] = []
    listed: set[tuple[str, int]] = set()
    for source in sources:
        if source.text and (source.file, source.line) not in listed:
            listing = _function_around(source) or Listing(
                file=source.file, function=source.function, first=source.line, lines=[source.text]
            )
            listings.append(listing)
            listed.update((source.file, listing["first"] + n) for n in range(len(listing["lines"])))
    return listings


def _header(function: str) -> re.Pattern[str]:
    name = re.escape(function.rpartition(".")[2])
    return re.compile(rf"\s*(async\s+)?def\s+{name}\b")


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _function_around(source: Source) -> Listing | None:
    """Finds the function around a line, or None if there is none or the file has changed since."""
    lines = linecache.getlines(source.file)
    if not 0 < source.line <= len(lines) or lines[source.line - 1].strip() != source.text:
        return None
    header = _header(source.function)
    start = next((n for n in reversed(range(source.line)) if header.match(lines[n])), None)
    if start is None:
        return None
    try:
        block = inspect.getblock(lines[start:])
    except (SyntaxError, tokenize.TokenError):
        return None
    name = source.function
    if "." not in name and (depth := _indent(lines[start])):
        outer = (text for text in reversed(lines[:start]) if text.strip() and _indent(text) < depth)
        if owner := _CLASS.match(next(outer, "")):
            name = f"{owner[1]}.{name}"
    text = textwrap.dedent("".join(block)).expandtabs(4).rstrip()
    listing = Listing(file=source.file, function=name, first=start + 1, lines=text.split("\n"))
    return listing if covers(listing, source.file, source.line) else None
