"""Finds the results that share memory with an input or with each other.

Autograd must know them as views, so that writing into one later changes the history of all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunder_compiler.autodiff.tape.entries import View
from thunder_compiler.autodiff.tape.graph import Edge, Graph, edge_of, has_no_edge, leads_nowhere
from thunder_compiler.capture.recording.recorder import Recorder
from thunder_compiler.capture.recording.training import Training
from thunder_compiler.errors import Unsupported
from thunder_compiler.ir import Op, Value, effects
from thunder_compiler.torch_private import autograd

Tensor = torch.Tensor


class FoundView(NamedTuple):
    edge: Edge
    parent: Edge
    source: Value
    ops: list[Op]
    value: Value

    def step(self, graph: Graph) -> View:
        return View(graph.port(self.edge), graph.port(self.parent), *self[2:])


def find_views(
    training: Training, results: Sequence[Tensor | None]
) -> tuple[dict[Value, Tensor], list[FoundView]]:
    """Finds the bases that are no results, and how each view follows from its parent."""
    recorder = training.recorder
    ours = {recorder.value_of(x): x for x in results if x is not None}
    views = {
        value: base
        for value, x in ours.items()
        if value not in recorder.input_tensors and (base := autograd.base_of(x)) is not None
    }
    if not views:
        return {}, []
    steps = {
        value: op
        for op, links in training.links.items()
        if links and effects.is_view(op)
        for value in op.outputs
    }
    visible = {**recorder.input_tensors, **ours}
    counts = Counter(map(id, views.values()))
    bases = {
        value: base
        for view, base in views.items()
        if counts[id(base)] > 1 or _is_piece(view, steps)
        if (value := recorder.known(base)) and value not in visible
    }
    visible |= bases
    found = []
    for value in views:
        source, ops = value, list[Op]()
        while source in steps and (not ops or source not in visible):
            ops.insert(0, steps[source])
            source = steps[source].args[0]
        parent = visible.get(source)
        if ops and parent is not None and parent.requires_grad and not ours[value].is_leaf:
            if not has_no_edge(parent):
                found.append(FoundView(edge_of(ours[value]), edge_of(parent), source, ops, value))
    return bases, found


def find_cut_views(recorder: Recorder, results: Sequence[Any]) -> dict[int, Tensor]:
    """Finds the base of each result that is a view of an intermediate, made under `no_grad`."""
    found = {}
    for position, x in enumerate(results):
        if isinstance(x, Tensor) and leads_nowhere(x):
            base = autograd.base_of(x)
            assert base is not None
            if recorder.value_of(x).root in recorder.input_tensors:
                continue  # the forward takes it from the input itself
            if base.dtype != x.dtype or x.is_conj():
                raise Unsupported("a result is a complex tensor's view, made under no_grad")
            found[position] = base
    return found


def _is_piece(view: Value, steps: Mapping[Value, Op]) -> bool:
    """Tells whether a view comes from `split` or the like, so that autograd refuses writes."""
    while view in steps and steps[view].result is view:
        view = steps[view].args[0]
    return view in steps


def shared_constants(
    recorder: Recorder, results: Sequence[Any], with_ports: Sequence[Tensor | None]
) -> set[int]:
    """Finds the results that require no gradient, but share memory with a tensor that does."""
    differentiable = [*with_ports, *(x for x in recorder.input_tensors.values() if x.requires_grad)]
    storages = {id(x.untyped_storage()) for x in differentiable if x is not None}
    return {
        position
        for position, x in enumerate(results)
        if isinstance(x, Tensor) and not x.requires_grad and id(x.untyped_storage()) in storages
    }
