"""Makes an ordinary cell of a `%%thunder` cell, so that IPython itself runs it.

The header line becomes a call of the session, and each definition gets a decorator. Line numbers,
`await`, the last value and failures then behave as in any other cell.
"""

import ast
import re
from collections.abc import Iterator

from thunder_magic.launch import is_rank

SESSION = "thunder"  # the shell's attribute that holds the session

_HEADER = re.compile(r"\s*%%thunder(?:\s+(.*?))?\s*", re.DOTALL)
_NPROC = re.compile(r"(?<!\S)--nproc\b")
_BEGIN = f"get_ipython().{SESSION}.cell"

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def rewrite_header(lines: list[str]) -> list[str]:
    """Replace the header, which may stand below blank lines and comments, by one line of Python."""
    start = next((n for n, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)
    if start is None or not (header := _HEADER.fullmatch(lines[start])):
        return lines
    above, below = lines[:start], lines[start + 1 :]
    if below and below[0].startswith("%%") and not _HEADER.fullmatch(below[0]):
        return [below[0], *above, lines[start], *below[1:]]  # The other magic hands the rest back.
    options = header[1] or ""
    if _NPROC.search(options.partition("#")[0]) and not is_rank():
        return [f"get_ipython().{SESSION}.launch({options!r}, {''.join(lines)!r})\n"]
    return [*above, f"{_BEGIN}({options!r})  # %%thunder\n", *below]


# Not true, but it keeps the terminal from taking the header alone for a complete cell.
rewrite_header.has_side_effects = True  # type: ignore[attr-defined]


def _definitions(node: ast.AST) -> Iterator[Definition]:
    """Yields what the cell defines in its own scope, also under `if`, `with` and the like."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Definition):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _definitions(child)


def _expression(source: str, at: ast.expr | ast.stmt) -> ast.expr:
    expression = ast.parse(source, mode="eval").body
    for node in ast.walk(expression):
        ast.copy_location(node, at)
    return expression


class JitDefinitions(ast.NodeTransformer):
    """Decorates the definitions of a cell that starts with the rewritten header."""

    def visit(self, node: ast.AST) -> ast.AST:
        match node:
            case ast.Module(body=[ast.Expr(ast.Call(ast.Attribute(attr="cell")) as begin), *_]):
                if ast.unparse(begin.func) == _BEGIN:
                    self._decorate(node, begin)
        return node

    def _decorate(self, cell: ast.AST, begin: ast.Call) -> None:
        definitions = list(_definitions(cell))
        begin.args.append(_expression(repr([d.name for d in definitions]), begin))
        for definition in definitions:
            # Outermost, so that it sees what the other decorators have made of the definition.
            at = definition.decorator_list[0] if definition.decorator_list else definition
            decorator = f"get_ipython().{SESSION}.definition({definition.name!r})"
            definition.decorator_list.insert(0, _expression(decorator, at))
