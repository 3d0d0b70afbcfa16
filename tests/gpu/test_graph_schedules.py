"""Random programs and random orders of calls, with CUDA graphs against eager."""

import linecache
import os
import random

import pytest
import torch
from torch.testing import assert_close

import thunder_magic as thunder
from gpu import backends
from gpu.graphs import grads, mlp, on_torch, randn, twins, watching

pytestmark = backends.needs("nvfuser", "triton")
EXAMPLES = int(os.environ.get("THUNDER_MAGIC_EXAMPLES", 20))

# `g` and `h` are on the GPU, `c` on the CPU, and `n` is a number. Capitals are new names.
LINES = [
    *["G = {g} @ {h} / 4", "G = ({g} + {h}).sin()", "G = {g}.cos() * {h}"] * 3,
    *["G = {g}.t()", "{g}.mul_(0.5)", "{g}[1].zero_()", "{g}.copy_({h}.sin())"],
    *["G = {g} * {n}", "{g}.add_({n})", "G = {g} + {c}[0, 0]", "G = {g} + {g}[row].sin()"],
    *["G = {g} + torch.rand_like({g})", "G = torch.rand_like({g} * {n})"],
    *["G = {c}.to('cuda')", "C = {g}.cpu()", "C = {c}.sin()", "{c}.add_(1)", "{g}.copy_({c})"],
    *["N = {g}.mean().item()", "N = {c}.mean().item()", "N = {n} / 2", "{g}[row] = 1"],
]


def program(pick):
    names = {"G": ["a", "b"], "C": ["host"], "N": ["steady", "changing"]}
    lines = ["def function(a, b, host, steady, changing, row):"]
    for number in range(18):
        g, h, c, n = (pick(names[kind][-4:]) for kind in "GGCN")
        line = pick(LINES).format(g=g, h=h, c=c, n=n)
        if line[0] in names:
            names[line[0]].append(f"v{number}")
            line = f"v{number}{line[1:]}"
        lines.append(line)
    lines.append(f"return {names['G'][-1]}, {pick(names['G'])}, {names['C'][-1]}")
    source, scope = "\n    ".join(lines) + "\n", {"torch": torch}
    file = f"<program {hash(source)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    exec(compile(source, file, "exec"), scope)
    return scope["function"], source


def test_programs_that_mix_the_host_and_the_gpu():
    replayed = 0
    for seed in range(EXAMPLES):
        function, source = program(random.Random(seed).choice)
        jitted, results = on_torch(function), []
        for each in (function, jitted):
            torch.manual_seed(seed)
            state, host = randn(4, 4), torch.randn(4, 4)
            results.append([state, host])
            for k in range(7):
                x = randn(4, 4)
                with watching() as seen:
                    results[-1] += [x, *each(x, state, host, 0.5, k / 8, k % 4)]
        assert_close(*results, rtol=1e-4, atol=1e-4, msg=lambda text: f"{text}\n{source}")  # noqa: B023
        assert thunder.cache_hits(jitted) >= 4, source
        replayed += seen.replays > 0
    assert replayed >= EXAMPLES / 2


@pytest.mark.parametrize("seed", range(EXAMPLES // 7))
def test_forwards_and_backwards_in_any_order(seed):
    results = []
    for model in reversed(twins(mlp)):
        torch.manual_seed(seed)
        draw, pending, kept = random.Random(seed), [], []
        with watching() as seen:
            for _ in range(200):
                action = draw.random()
                if action < 0.4 or not pending:
                    pending.append(model(randn(draw.choice([2, 40]), 8)))
                    kept.append(pending[-1].detach())
                elif action < 0.8:
                    pending.pop(draw.randrange(len(pending))).sum().backward()
                elif action < 0.87:
                    draw.choice(pending).sum().backward(retain_graph=True)
                elif action < 0.92:
                    pending.pop(0)
                elif action < 0.96:
                    with torch.no_grad():
                        kept.append(model(randn(40, 8)))
                else:
                    kept.append(grads(model))
                    model.zero_grad()
        results.append([kept, grads(model)])
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert seen.replays > 80
