"""The front end's files as one script and one style sheet, with no bundler."""

import functools
import graphlib
import hashlib
import json
import re
from pathlib import Path

_FRONTEND = Path(__file__).parent.parent / "frontend"
_IMPORT = re.compile(r'from "\./([\w/]+\.js)"')

# Each module becomes a blob, and its imports point at the blobs of the others. A page does
# this once, however many widgets it shows.
_LOADER = """\
const load = (modules) => {
  const urls = {};
  for (const [name, source] of modules) {
    const linked = source.replace(/from "\\.\\/([\\w/]+\\.js)"/g, (_, to) => `from "${urls[to]}"`);
    urls[name] = URL.createObjectURL(new Blob([linked], { type: "text/javascript" }));
  }
  return import(urls["index.js"]);
};
const frontend = (globalThis[Symbol.for(%s)] ??= load(%s));
"""


def embeddable(data: object) -> str:
    """Returns compact JSON that is safe inside a `<script>` element."""
    return json.dumps(data, separators=(",", ":"), check_circular=False).replace("<", "\\u003c")


@functools.cache
def script() -> str:
    """Returns JavaScript that defines `frontend`, a promise of `frontend/index.js`'s exports."""
    files = sorted(_FRONTEND.rglob("*.js"))
    sources = {f.relative_to(_FRONTEND).as_posix(): f.read_text(encoding="utf-8") for f in files}
    imports = {name: _IMPORT.findall(source) for name, source in sources.items()}
    order = graphlib.TopologicalSorter(imports).static_order()
    modules = embeddable([(name, sources[name]) for name in order])
    digest = hashlib.sha256(modules.encode()).hexdigest()[:16]
    return _LOADER % (embeddable(f"thunder-magic {digest}"), modules)


@functools.cache
def style() -> str:
    return "\n".join(file.read_text(encoding="utf-8") for file in sorted(_FRONTEND.glob("*.css")))
