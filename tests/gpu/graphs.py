"""Small models for the tests of CUDA graphs, and counts of what those graphs do."""

import contextlib
import copy
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_magic as thunder
from gpu import backends, simulated
from thunder_compiler.executors.cuda_graphs import graph as graph_module


@dataclass
class Seen:
    captures: int = 0
    pools: list = field(default_factory=list)  # that of each replay
    copies: int = 0  # tensors that were copied into or out of a graph
    launches: int | None = None  # outside graphs; only the simulated device knows

    @property
    def replays(self):
        return len(self.pools)


@contextlib.contextmanager
def watching():
    seen, kind = Seen(), torch.cuda.CUDAGraph
    begin, replay, copy_all = kind.capture_begin, kind.replay, graph_module.copy_all

    def counted_begin(graph, pool=None, **options):
        seen.captures += pool is not None
        begin(graph, pool, **options)

    def counted_replay(graph):
        seen.pools.append(graph.pool())
        replay(graph)

    def counted_copies(pairs):
        pairs = list(pairs)
        seen.copies += len(pairs)
        copy_all(pairs)

    counting = simulated.counting() if simulated.is_installed() else contextlib.nullcontext()
    with pytest.MonkeyPatch.context() as patch, counting as counts:
        patch.setattr(kind, "capture_begin", counted_begin)
        patch.setattr(kind, "replay", counted_replay)
        patch.setattr(graph_module, "copy_all", counted_copies)
        yield seen
    if counts:
        seen.launches = counts.launches - counts.graphs


def on_torch(function):
    return thunder.jit(function, executors=[], cuda_graphs=True)


def fused(function, cuda_graphs=True):
    return thunder.jit(function, executors=backends.ON_CUDA, cuda_graphs=cuda_graphs)


def randn(*shape):
    return torch.randn(*shape, device="cuda")


def layers(x, weight):
    return ((x @ weight).tanh() @ weight).sigmoid()


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8), nn.Tanh()).cuda()


def twins(make, jit=on_torch):
    model = make()
    return jit(copy.deepcopy(model)), model


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))
        self.dropout = dropout

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.out(y.transpose(1, 2).flatten(2)), self.dropout)
        return x + self.mlp(self.second(x))


def gpt(dropout=0.0):
    blocks = [Block(16, dropout) for _ in range(2)]
    return nn.Sequential(nn.Embedding(20, 16), *blocks, nn.Linear(16, 20)).cuda()


def batches(count):
    return [torch.randint(20, (2, 8), device="cuda") for _ in range(count)]


def loss_of(model, tokens, autocast=False):
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
