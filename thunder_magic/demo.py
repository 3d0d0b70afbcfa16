"""`python -m thunder_magic demo`: one `%%thunder` cell on a small GPT, in an IPython shell."""

import importlib.util
import shlex
import sys
import textwrap
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from thunder_compiler.runtime.jit import record_of
from thunder_magic import bench, verify
from thunder_magic.doctor import find_extension
from thunder_magic.report import text
from thunder_magic.report.reporter import reports_of

SETUP = """\
import torch
import torch.nn.functional as F
from torch import nn
%load_ext thunder_magic
"""

CELL = """\
%%thunder --quiet
class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x, future):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT / q.size(-1) ** 0.5).masked_fill(future, -torch.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)

class GPT(nn.Module):
    def __init__(self, vocabulary=256, length=256, width=128, heads=4, layers=4):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens):
        place = torch.arange(tokens.size(1))
        x, future = self.tokens(tokens) + self.places(place), place > place[:, None]
        for block in self.blocks:
            x = block(x, future)
        return self.head(self.norm(x))

torch.manual_seed(0)
gpt, tokens = GPT().requires_grad_(False), torch.randint(256, (8, 256))
logits = gpt(tokens)
"""


def _how_to_open_lab() -> str:
    if Path("labextension/lab.mk").exists():
        return "make lab"
    python = shlex.quote(sys.executable)
    install = (
        "" if importlib.util.find_spec("jupyterlab") else f"{python} -m pip install jupyterlab"
    )
    return " && ".join(filter(None, [install, f"{python} -m jupyterlab"]))


def main() -> int:
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    for number, cell in enumerate((SETUP, CELL), 1):
        print(f"In [{number}]:\n{textwrap.indent(cell, '    ')}", flush=True)
        if not shell.run_cell(cell, store_history=True).success:
            return 1
    gpt, tokens = shell.user_ns["gpt"], shell.user_ns["tokens"]
    record = record_of(gpt)
    assert record is not None
    (report,) = reports_of([record])
    print(text.brief([report]), end="\n\n")
    if report.current:
        print("\n".join(text.claims(report.current)), end="\n\n", flush=True)
    verification = verify(gpt, tokens)
    print(verification, bench(gpt, tokens), sep="\n", end="\n\n")
    print(f"To see all this in the inspector, open JupyterLab: {_how_to_open_lab()}")
    if importlib.util.find_spec("jupyterlab") and not find_extension("thunder-magic"):
        print("For its side panel, install Node.js 20.19 or later, and then thunder-magic again.")
    return 0 if verification else 1
