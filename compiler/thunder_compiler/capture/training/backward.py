"""Records the backward of a first call, by running its autograd nodes by hand."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from thunder_compiler.autodiff import segments
from thunder_compiler.autodiff.graph import INPUT, Graph, Port, Propagation, edge_of
from thunder_compiler.autodiff.replay import node_name
from thunder_compiler.autodiff.tape import Applied, Noted, Segment, Tape
from thunder_compiler.capture.training.aliases import find_views, shared_constants
from thunder_compiler.capture.training.functions import library_nodes, note_library_node
from thunder_compiler.errors import Unsupported
from thunder_compiler.ir import Op, Origin, TensorType, TorchCall, Value, effects, prims
from thunder_compiler.torch_private import autograd

if TYPE_CHECKING:
    from thunder_compiler.capture.recorder import Recorder

Tensor = torch.Tensor

_PIECES_WHEN_DISTRIBUTED = 8  # each hands its gradients to the reducer while the next one runs
_LINEAR_IN_GRADIENTS = ("Split", "Unbind", "Rnn", "Lstm", "Gru", "Foreach")


def record_backward(recorder: Recorder, results: Sequence[Any]) -> Tape | None:
    """`results` has the real object for each result of the computation."""
    training = recorder.session.training
    with recorder.paused():
        rebased = training.rebased_inputs()
        tensors = [x if _has_port(recorder, x) else None for x in results]
        if not rebased and all(x is None for x in tensors):
            return (
                Tape(inner_backward=training.inner_backward, regions=training.regions)
                if training.inner_backward
                else None
            )
        if training.under_hooks and training.regions:
            raise Unsupported("a checkpoint stands inside saved tensor hooks")
        tape = Tape(regions=training.regions, first_graph=training.first_graph)
        tape.inner_backward = training.inner_backward
        bases, views = find_views(recorder, tensors)
        bases |= rebased
        tensors += bases.values()
        edges = [None if x is None else edge_of(x) for x in tensors]
        graph = Graph(filter(None, edges), training.input_edges())
        tape.bases = list(bases)
        tape.ports = [edge and graph.port(edge) for edge in edges]
        tape.rebased = {
            graph.port(edge_of(x)): recorder.inputs.index(v) for v, x in rebased.items()
        }
        tape.constants = shared_constants(recorder, results, tensors)
        tape.node_names = [node_name(node) for node in graph.nodes]
        for node in library_nodes(recorder.session, graph):
            note_library_node(recorder.session, node)
        training.refuse_unknown_nodes(graph)
        alone = {i for i, node in enumerate(graph.nodes) if node in training.applied}
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        ports = {port: x for port, x in zip(tape.ports, tensors, strict=True) if port}
        by_port = {step.port: step for step in (view.step(graph) for view in views)}
        pieces = _PIECES_WHEN_DISTRIBUTED if distributed else 1
        tape.steps = segments.group(graph, ports, by_port, alone, pieces)
    for edge, x in zip(edges, tensors, strict=True):
        if edge and x is not None:
            training.values_by_edge[edge] = recorder.value_of(x)
    taping = _Taping(
        recorder, graph, {p: TensorType.of(x) for p, x in ports.items() if x is not None}
    )
    end = len(recorder.ops)
    autograd.apart_from_engine(lambda: taping.record_all(tape.segments))
    del recorder.ops[end:]
    if not any(segment.spent for segment in tape.segments):
        tape.script = list(_script(recorder))
    return tape


def _has_port(recorder: Recorder, x: Any) -> bool:
    """A view that was made without gradients claims to require one, but leads nowhere."""
    if not isinstance(x, Tensor) or not x.requires_grad:
        return False
    return (
        x.grad_fn is not None
        or autograd.base_of(x) is None
        or not autograd.base_of(x).requires_grad
    )


def _script(recorder: Recorder) -> Iterator[Noted | Applied]:
    """The forward as autograd saw it."""
    training = recorder.session.training
    applied = sorted(training.applied.values(), key=lambda pair: pair[0], reverse=True)
    for index, call in enumerate([*recorder.ops, None]):
        while applied and applied[-1][0] <= index:
            yield applied.pop()[1]
        for op in call.leaves() if call else ():
            if op.target is not prims.advance_versions:
                yield Noted(op, training.links.get(op, ()))


class _Taping:
    """Records segments, those nearest to the results first."""

    def __init__(self, recorder: Recorder, graph: Graph, types: dict[Port, TensorType]) -> None:
        self.recorder, self.graph = recorder, graph
        self.training = recorder.session.training
        self.types = types  # the layout in which each port's gradient is expected
        self.calls = {op.origin: op for op in recorder.ops} if self.training.with_gradients else {}
        self.node_counts = Counter(map(self._origin, range(len(graph.nodes))))

    def record_all(self, segments: Sequence[Segment]) -> None:
        recorder = self.recorder
        checks, self.training.by_hand, recorder.dry = len(recorder.checks), True, True
        try:
            with torch.no_grad(), autograd.no_autocast():
                for segment in reversed(segments):
                    self._record(segment)
        finally:
            del recorder.checks[checks:]
            self.training.by_hand = recorder.dry = False
            recorder.node = recorder.origin = None

    def _record(self, segment: Segment) -> None:
        recorder, start = self.recorder, len(self.recorder.ops)
        node = self.graph.nodes[segment.nodes[0]]
        try:
            seeds = {port: self._seed(port) for port in segment.entries}
            segment.seeds = [recorder.define(x, self._name(p)) for p, x in seeds.items()]
            if node in self.training.applied:
                self._record_custom(segment, node)
            else:
                self._record_formulas(segment, Propagation(self.graph, seeds, segment.exits))
            segment.ops, segment.recorded = recorder.ops[start:], True
        except (RuntimeError, IndexError):
            segment.spent = self.training.freed
        finally:
            del recorder.ops[start:]

    def _seed(self, port: Port) -> Tensor:
        expected, like = self.graph.expected(port), self.types.get(port)
        type = TensorType.dense(expected.shape, expected.dtype, expected.device)
        return self._zeros(
            like if like and like.is_dense and like.shape == type.shape else type, type
        )

    def _zeros(self, layout: TensorType, kind: TensorType) -> Tensor:
        with self.recorder.paused():
            shape, strides = layout.shape, layout.strides
            return torch.empty_strided(shape, strides, dtype=kind.dtype, device=kind.device).zero_()

    def _name(self, port: Port) -> str:
        if port.node == INPUT:
            return f"grad_{self.recorder.inputs[port.slot].name}"
        value = self.training.value_at((self.graph.nodes[port.node], port.slot))
        return f"grad_{value.name}" if value else "grad"

    def _origin(self, number: int) -> Origin | None:
        return self.recorder.origins_by_node.get(autograd.sequence_number(self.graph.nodes[number]))

    def _record_formulas(self, segment: Segment, flow: Propagation) -> None:
        recorder, start = self.recorder, len(self.recorder.ops)
        for origin, group in itertools.groupby(segment.nodes, self._origin):
            numbers = list(group)
            name = origin.name if origin else self.graph.nodes[numbers[0]].name()
            recorder.origin = Origin(f"{name} backward", origin.stack if origin else ())
            whole = len(numbers) == self.node_counts[origin]
            if not (whole and origin in self.calls and self._supplied(origin, numbers, flow)):
                for number in numbers:
                    recorder.node = self.graph.nodes[number]
                    flow.run(number, recorder.node)
        if any(
            op.is_aten and op.target.namespace == "aten" and _draws(op)
            for op in recorder.ops[start:]
        ):
            raise Unsupported("a derivative formula draws random numbers")
        made = {value for op in recorder.ops[start:] for value in op.outputs}
        for port, grad in flow.arrived.items():
            value = None if grad is None else recorder.value_of(grad)
            segment.grads.append(value)
            if value is not None:
                value.name = self._name(port) if value in made else value.name
                self.types[port] = value.tensor if value.tensor.is_dense else self.types.get(port)
        segment.needed = frozenset(filter(self._minds_zeros, segment.entries))

    def _minds_zeros(self, port: Port) -> bool:
        """For instance, `svd` skips a term that may be infinite if its vectors get no gradient."""
        name = self.graph.nodes[port.node].name()
        several = len(self.graph.ports(port.node)) > 1
        return several and not any(word in name for word in _LINEAR_IN_GRADIENTS)

    def _supplied(self, origin: Origin | None, numbers: list[int], flow: Propagation) -> bool:
        """Record the gradient that an executor has for the call that made these nodes, if any."""
        call, value_at, graph = self.calls[origin], self.training.value_at, self.graph
        executors = self.recorder.session.options.executors
        executor = next(each for each in executors if each.decline(call) is None)
        entering = {
            value_at((graph.nodes[port.node], port.slot)): port
            for number in numbers
            for port in graph.ports(number)
            if port in flow.waiting
        }
        leaving = {
            value_at(edge): port
            for number in numbers
            for edge, port in zip(
                graph.nodes[number].next_functions, graph.next_ports[number], strict=True
            )
            if port and port.node not in numbers
        }
        if not entering or not {*call.outputs} >= {*entering} or not {*call.inputs} >= {*leaving}:
            return False
        grads = [
            self.recorder.value_of(flow.waiting[entering[v]]) if v in entering else None
            for v in call.outputs
        ]
        op = executor.gradient(call, grads, [value for value in leaving if value])
        if op is None:
            return False
        found = [self._zeros(value.tensor, value.tensor) for value in op.outputs]
        result = tuple(
            self.recorder.define(x, v.name) for x, v in zip(found, op.outputs, strict=True)
        )
        self.recorder.ops.append(op.replace(result=result, origin=self.recorder.origin))
        for port in entering.values():
            del flow.waiting[port]
        for port, grad in zip(leaving.values(), found, strict=True):
            flow.send(port, grad)
        return True

    def _record_custom(self, segment: Segment, node: autograd.Node) -> None:
        """The user's `backward` runs as Python when autograd gets there, so it may do anything."""
        _, applied = self.training.applied[node]
        segment.custom = applied
        seeds = dict(zip(segment.entries, segment.seeds, strict=True))
        grads = [seeds.get(port) for port in self.graph.ports(segment.nodes[0])]
        ports = self.graph.next_ports[segment.nodes[0]]
        segment.exits = [port for port in ports if port]
        results = []
        for port in ports:
            expected = port and self.graph.expected(port)
            type = port and TensorType.dense(expected.shape, expected.dtype, expected.device)
            results.append(Value(self._name(port), type) if port and type else None)
        segment.grads = [value for value in results if value]
        origin = Origin(f"{applied.name} backward", applied.origin.stack if applied.origin else ())
        target = TorchCall(f"{applied.name}_backward", "", applied.backward)
        args = (grads, applied.saved, applied.attributes)
        self.recorder.ops.append(Op(target, args, {}, tuple(results), origin))


def _draws(op: Op) -> bool:
    return effects.is_random(op) and not op.name.endswith("_backward")
