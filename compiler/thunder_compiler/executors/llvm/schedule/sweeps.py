"""Divides the work on a row into sweeps, and chooses what one sweep spills for later ones."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from thunder_compiler.fusion import costs
from thunder_compiler.fusion.nests import EFFECTS, REDUCTIONS, Nest

_RECOMPUTE = 2  # anything more expensive is spilled


@dataclass
class Sweep:
    """A sweep is one pass over a row. Its fields list nodes by their positions."""

    reductions: list[int] = field(default_factory=list)
    effects: list[int] = field(default_factory=list)
    spills: list[int] = field(default_factory=list)
    reloads: list[int] = field(default_factory=list)
    computes: list[int] = field(default_factory=list)  # all else that it needs, in order


def plan_sweeps(nest: Nest, room: int) -> list[Sweep]:
    """Plans the sweeps over a row, if there are rows, and a last one for the row as a whole.

    `room` is how many bytes may be spilled for each element.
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
            turn = count if k not in turns else count - 1 if in_place else turns[k]
            sweeps[turn].effects.append(k)

    first_in: dict[int, Sweep] = {}
    spilled: set[int] = set()
    for sweep in sweeps:
        totals = _recompute_costs(nest, in_row, spilled)
        needed = {arg for k in sweep.reductions + sweep.effects for arg in nest.nodes[k].args}
        for k in reversed(range(len(nest.nodes))):
            if k not in needed or nest.nodes[k].op in REDUCTIONS:
                continue
            is_expensive = totals[k] > _RECOMPUTE and nest.nodes[k].dtype is not torch.bool
            size = max(nest.nodes[k].dtype.itemsize, 4)
            if in_row[k] and k in first_in and k not in spilled and is_expensive and size <= room:
                room -= size
                spilled.add(k)
                first_in[k].spills.append(k)
            if k in spilled:
                sweep.reloads.append(k)
            else:
                sweep.computes.append(k)
                needed.update(nest.nodes[k].args)
        sweep.computes.reverse()
        first_in = dict.fromkeys(sweep.computes, sweep) | first_in
    return sweeps


def _recompute_costs(nest: Nest, in_row: list[bool], spilled: set[int]) -> list[int]:
    """Estimates the cost of recomputing each node."""
    totals: list[int] = []
    for k, node in enumerate(nest.nodes):
        if k in spilled or not in_row[k]:
            cost = int(k in spilled)
        elif node.op == "load":
            cost = 1 if 1 in node.detail.strides and not node.args else 8
        else:
            cost = max(costs.work(node.op), 1) + sum(totals[arg] for arg in set(node.args))
        totals.append(min(cost, 1000))
    return totals
