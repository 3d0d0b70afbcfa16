"""What the checks share. All of it runs on each rank."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import thunder_magic as thunder
from thunder_compiler.runtime.jit import record_of


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 2 * width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(12, 16)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(16, 12)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch(step, *, shared=False):
    seed = step if shared else 100 * step + dist.get_rank()
    return torch.randint(12, (2, 4, 6), generator=torch.Generator().manual_seed(seed)).unbind()


def loss_of(model, tokens, targets):
    return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


def train(model, steps=5, *, shared=False):
    """The losses, and the weights afterwards."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, *batch(step, shared=shared))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, list(model.parameters())


def step_of(model, optimizer):
    def step(tokens, targets):
        optimizer.zero_grad()
        loss = loss_of(model, tokens, targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def assert_close(got, want):
    """DTensors must also be sharded alike."""
    if isinstance(want, list | tuple):
        for ours, theirs in zip(got, want, strict=True):
            assert_close(ours, theirs)
    elif isinstance(want, DTensor):
        assert (type(got), got.placements, got.shape) == (DTensor, want.placements, want.shape)
        assert_close(got.to_local(), want.to_local())
    else:
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def part(jitted, name):
    parts = {record.name: record for record in record_of(jitted).parts}
    assert name in parts, thunder.explain(jitted)
    return parts[name]


def assert_compiled(record, hits):
    """Compiled code has served that many calls, with fused kernels in both directions."""
    assert record.hits == hits, (record.name, record.hits, record.fallbacks, record.compilations)
    program = record.last.program()
    for traces in filter(None, (program.traces, program.backward_traces)):
        assert any(op.executor == "llvm" for op in traces[-1].ops), traces[-1]


def collectives_so_far():
    """Gloo numbers the collectives that it really runs."""
    return dist.group.WORLD._get_sequence_number_for_group()


def counted(fn, *args):
    before = collectives_so_far()
    return fn(*args), collectives_so_far() - before
