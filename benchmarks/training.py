"""Trains a small GPT eagerly and compiled, and compares losses, speed and saved bytes.

Run `python benchmarks/training.py`. It exits with 1 if a target is missed.
"""

import argparse
import math
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import thunder_magic as thunder

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 256, 128, 128, 4, 4, 8
DROPOUT = 0.1
MAX_LOSS_GAP, MAX_MISSES, MAX_SAVED = 1e-4, 5, 0.8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(DROPOUT)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(F.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, targets):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Run:
    """One training run, with a random stream of its own so that runs can take turns."""

    def __init__(self, steps, jit_model=False, jit_step=False):
        torch.manual_seed(0)
        self.model = model = thunder.jit(GPT()) if jit_model else GPT()
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda i: min((i + 1) / 10, (1 + math.cos(math.pi * i / steps)) / 2)
        )

        def step(tokens, targets):
            optimizer.zero_grad()
            loss = model(tokens, targets)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss.item()

        self.step = thunder.jit(step) if jit_step else step
        self.random_state = torch.get_rng_state()
        self.losses, self.seconds = [], []

    def advance(self):
        torch.set_rng_state(self.random_state)
        data = batch()
        start = time.perf_counter()
        self.losses.append(self.step(*data))
        self.seconds.append(time.perf_counter() - start)
        self.schedule.step()
        self.random_state = torch.get_rng_state()


def batch():
    """Rows that count up from a random start, by a random stride."""
    start, stride = torch.randint(VOCABULARY, (BATCH, 1)), torch.randint(1, 4, (BATCH, 1))
    rows = (start + stride * torch.arange(CONTEXT + 1)) % VOCABULARY
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def saved_bytes(model):
    """The memory that one forward hands to autograd, less the parameters'."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = model(*batch())
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    del loss
    return sum(sizes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    eager = Run(steps)
    by_model, by_step = Run(steps, jit_model=True), Run(steps, jit_step=True)
    for _ in range(steps):
        for run in (eager, by_model, by_step):
            run.advance()

    base, met = statistics.median(eager.seconds), True
    first, *_, last = eager.losses
    print(f"eager       {base * 1e3:6.1f} ms a step, loss from {first:.3f} to {last:.3f}")
    for name, run, jitted in (("model", by_model, by_model.model), ("step", by_step, by_step.step)):
        seconds, hits = statistics.median(run.seconds), thunder.cache_hits(jitted)
        gap = max(abs(ours - theirs) for ours, theirs in zip(run.losses, eager.losses, strict=True))
        wait = sum(run.seconds[:MAX_MISSES]) - sum(eager.seconds[:MAX_MISSES])
        print(
            f"{f'jit({name})':11} {seconds * 1e3:6.1f} ms a step, {base / seconds:.2f}x eager, "
            f"wait {wait:.1f} s, {hits} of {steps} cache hits, largest loss gap {gap:.1e}"
        )
        met &= seconds < base and gap <= MAX_LOSS_GAP and hits >= steps - MAX_MISSES
    ours, theirs = saved_bytes(by_model.model), saved_bytes(eager.model)
    print(f"saved for backward: {ours:,} bytes, {ours / theirs:.2f} of eager's {theirs:,}")
    return 0 if met and ours <= MAX_SAVED * theirs else 1


if __name__ == "__main__":
    sys.exit(main())
