"""The part of autograd's graph that one call made, and a way to run its nodes by hand.

Running a node by hand applies PyTorch's own derivative formula. Unlike the engine it fires no
hook, accumulates no `.grad` and frees nothing.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunder_compiler.torch_private import autograd
from thunder_compiler.torch_private.autograd import Node

Edge = tuple[Node, int]
INPUT = -1


class Port(NamedTuple):
    """Where a gradient arrives: a slot of a numbered node, or `INPUT` and an input's position."""

    node: int
    slot: int


def edge_of(tensor: torch.Tensor) -> Edge:
    """Where the gradient of a tensor that requires one goes."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        return tensor.view_as(tensor).grad_fn.next_functions[0]  # type: ignore[union-attr]


class Graph:
    """The nodes between `roots` and `inputs`. Their numbers depend on the graph's shape alone."""

    def __init__(self, roots: Iterable[Edge], inputs: Mapping[Edge, int]) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self._inputs = inputs
        self._input_edges = {position: edge for edge, position in inputs.items()}
        for root in roots:
            self.port(root)
        self.next_ports: list[list[Port | None]] = []
        for node in self.nodes:  # grows meanwhile
            edges = node.next_functions
            self.next_ports.append([None if e[0] is None else self.port(e) for e in edges])

    def port(self, edge: Edge) -> Port:
        if edge in self._inputs:
            return Port(INPUT, self._inputs[edge])
        node, slot = edge
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return Port(self._numbers[node], slot)

    def __contains__(self, node: Node) -> bool:
        return node in self._numbers

    def expected(self, port: Port) -> Any:
        """The `shape`, `dtype` and `device` of the gradient at a port."""
        is_input = port.node == INPUT
        node, slot = self._input_edges[port.slot] if is_input else (self.nodes[port.node], port.slot)
        return autograd.expected_gradients(node)[slot]

    def propagate(
        self,
        numbers: Sequence[int],
        seeds: Mapping[Port, torch.Tensor],
        exits: Collection[Port],
        run: Callable[[Node, list[Any]], Any],
    ) -> dict[Port, torch.Tensor]:
        """Pass gradients through these nodes, in order, and return those that reach `exits`."""
        waiting, arrived = dict(seeds), {}
        for number in numbers:
            node = self.nodes[number]
            slots = range(len(autograd.expected_gradients(node)))
            grads = [waiting.pop(Port(number, slot), None) for slot in slots]
            if all(grad is None for grad in grads):
                continue
            found = run(node, grads)
            found = found if isinstance(found, tuple) else (found,)
            for port, grad in zip(self.next_ports[number], found, strict=False):
                if port is not None and grad is not None:
                    grad = _fitted(grad, self.expected(port))
                    totals = arrived if port in exits else waiting
                    totals[port] = totals[port] + grad if port in totals else grad
        return arrived


def _fitted(grad: torch.Tensor, expected: Any) -> torch.Tensor:
    """Undo broadcasting and type promotion, as the engine does after each node."""
    if list(grad.shape) != list(expected.shape):
        grad = grad.sum_to_size(expected.shape)
    if grad.dtype != expected.dtype or grad.device != expected.device:
        grad = grad.to(expected.device, expected.dtype)
    return grad
