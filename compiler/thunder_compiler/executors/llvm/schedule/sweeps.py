"""Divides the work on a row into sweeps, and chooses what one sweep keeps for later ones."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from thunder_compiler.fusion import costs
from thunder_compiler.fusion.nests import EFFECTS, REDUCTIONS, Nest

_RECOMPUTE = 2  # anything dearer is kept


@dataclass
class Sweep:
    """Positions of nodes."""

    reductions: list[int] = field(default_factory=list)
    effects: list[int] = field(default_factory=list)
    keeps: list[int] = field(default_factory=list)
    recalls: list[int] = field(default_factory=list)
    computes: list[int] = field(default_factory=list)  # all that it needs but those, in order


def plan_sweeps(nest: Nest, room: int) -> list[Sweep]:
    """The sweeps over a row, and a last one for the row as a whole. Without rows, just that.

    `room` is how many bytes may be kept for each element.
    """
    phases, varying = nest.phases(), nest.varying()
    in_row = [bool(mask >> nest.outer) for mask in varying]
    loaded = {node.detail.buffer for node in nest.loads}
    turns = {}
    for k, node in enumerate(nest.nodes):
        if node.op in REDUCTIONS or (node.op in EFFECTS and in_row[k]):
            turns[k] = phases[k] - (node.op in REDUCTIONS)
    count = max(turns.values(), default=-1) + 1
    sweeps = [Sweep() for _ in range(count + 1)]
    for k, node in enumerate(nest.nodes):
        if node.op in REDUCTIONS:
            sweeps[turns[k]].reductions.append(k)
        elif node.op in EFFECTS:
            in_place = node.op == "store" and node.detail.buffer in loaded
            sweeps[count if k not in turns else count - 1 if in_place else turns[k]].effects.append(
                k
            )

    first_in: dict[int, Sweep] = {}
    kept: set[int] = set()
    for sweep in sweeps:
        prices = _prices(nest, in_row, kept)
        needed = {arg for k in sweep.reductions + sweep.effects for arg in nest.nodes[k].args}
        for k in reversed(range(len(nest.nodes))):
            if k not in needed or nest.nodes[k].op in REDUCTIONS:
                continue
            is_dear = prices[k] > _RECOMPUTE and nest.nodes[k].dtype is not torch.bool
            size = max(nest.nodes[k].dtype.itemsize, 4)
            if in_row[k] and k in first_in and k not in kept and is_dear and size <= room:
                room -= size
                kept.add(k)
                first_in[k].keeps.append(k)
            if k in kept:
                sweep.recalls.append(k)
            else:
                sweep.computes.append(k)
                needed.update(nest.nodes[k].args)
        sweep.computes.reverse()
        first_in = dict.fromkeys(sweep.computes, sweep) | first_in
    return sweeps


def _prices(nest: Nest, in_row: list[bool], kept: set[int]) -> list[int]:
    """What it takes to get each node again."""
    prices: list[int] = []
    for k, node in enumerate(nest.nodes):
        if k in kept or not in_row[k]:
            price = int(k in kept)
        elif node.op == "load":
            price = 1 if 1 in node.detail.strides and not node.args else 8
        else:
            price = max(costs.work(node.op), 1) + sum(prices[arg] for arg in set(node.args))
        prices.append(min(price, 1000))
    return prices
