"""Group the nodes of a call into segments, each of which becomes one node of autograd's graph.

Nodes share a segment when the same results depend on them. So the engine runs just what eager
would run: an unused result costs nothing, and leaves its inputs' gradients None.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from thunder_compiler.autodiff.tape.entries import Leaf, Segment, Step, View
from thunder_compiler.autodiff.tape.graph import INPUT, Graph, Port
from thunder_compiler.errors import Unsupported
from thunder_compiler.torch_private import autograd


def group(
    graph: Graph,
    results: Collection[Port],
    views: Mapping[Port, View],
    alone: Collection[int],
    pieces: int,
    in_order: bool = False,
) -> list[Step]:
    """Returns the steps of a call, inputs first. The nodes in `alone` get a segment each.

    No segment holds much more than `1 / pieces` of the inputs' gradients. With `in_order` the
    nodes run exactly in eager's order, which other ranks rely on where nodes communicate.
    """
    bits = (1 << position for position in itertools.count())
    marks: dict[Port, int] = defaultdict(int)  # one bit for each result that depends on the port
    for port in results:
        marks[port] |= next(bits)
    ranked: list[tuple[int, Step]] = []  # the higher the rank, the nearer the inputs
    groups: dict[int, tuple[int, list[int]]] = {}  # the open group of each mark, with its rank
    closed: list[tuple[int, list[int]]] = []
    turns = itertools.count()

    def rank(mark: int) -> int:
        return next(turns) if in_order else mark.bit_count()

    views_by_node = defaultdict(list)
    for view in views.values():
        views_by_node[view.port.node].append(view)
    for number in _in_engine_order(graph, views.values()):
        for view in views_by_node.get(number, ()):
            marks[view.parent] |= marks[view.port] | next(bits)
            ranked.append((rank(marks[view.port]), view))
        mark = 0
        for port in graph.ports(number):
            mark |= 0 if port in views else marks[port]
        if not mark:
            continue
        if autograd.is_accumulator(graph.nodes[number]):
            port = Port(number, 0)
            ranked.append((rank(mark | next(bits)), Leaf(port, graph.type(port))))
            continue
        mark |= next(bits) if number in alone else 0
        if mark not in groups:
            if in_order:
                closed += groups.values()
                groups.clear()
            groups[mark] = (rank(mark), [])
        groups[mark][1].append(number)
        for target in filter(None, graph.next_ports[number]):
            marks[target] |= mark | (next(bits) if number in alone else 0)
    inputs = {p for ports in graph.next_ports for p in ports if p and p.node == INPUT}
    share = sum(_size(graph, port) for port in inputs) / pieces
    for place, numbers in (*closed, *groups.values()):
        runs = _cut(graph, numbers, share) if pieces > 1 else [numbers]
        ranked += [(place, _segment(graph, run, views)) for run in reversed(runs)]
    steps = [step for _, step in sorted(ranked, key=lambda pair: -pair[0])]
    _find_entries(graph, steps, results, views)
    return steps


def _in_engine_order(graph: Graph, views: Iterable[View]) -> Iterator[int]:
    """Yields the nodes in the engine's order: always the latest whose gradients have all arrived.

    Age alone is not enough: after a write, a view gets its new node only when it is next used.
    """
    following = [[p.node for p in row if p and p.node != INPUT] for row in graph.next_ports]
    for view in views:
        if view.parent.node not in (INPUT, view.port.node):
            following[view.port.node].append(view.parent.node)
    awaited = Counter(number for row in following for number in row)

    def entry(number: int) -> tuple[int, int]:
        return -autograd.sequence_number(graph.nodes[number]), number

    ready = sorted(entry(number) for number in range(len(following)) if not awaited[number])
    while ready:
        _, number = heapq.heappop(ready)
        yield number
        for target in following[number]:
            awaited[target] -= 1
            if not awaited[target]:
                heapq.heappush(ready, entry(target))
    if any(awaited.values()):
        raise Unsupported("the views among the results depend on each other in a circle")


def _size(graph: Graph, port: Port) -> int:
    return math.prod(graph.expected(port).shape)


def _segment(graph: Graph, numbers: list[int], views: Collection[Port]) -> Segment:
    inside = set(numbers)
    targets = (port for number in numbers for port in graph.next_ports[number] if port)
    exits = dict.fromkeys(port for port in targets if port.node not in inside or port in views)
    return Segment(numbers, [], list(exits))


def _find_entries(
    graph: Graph, steps: Sequence[Step], results: Collection[Port], views: Collection[Port]
) -> None:
    segments = [step for step in steps if isinstance(step, Segment)]
    fed = {*results, *(port for segment in segments for port in segment.exits)}.difference(views)
    for segment in segments:
        segment.entries = [p for n in segment.nodes for p in graph.ports(n) if p in fed]


def _cut(graph: Graph, numbers: list[int], share: float) -> list[list[int]]:
    """Cuts the nodes into runs that each finish about `share` elements of the inputs' gradients.

    Each cut falls where the fewest elements are in flight, which is between layers.
    """
    finished, in_flight = [], []
    total, pending = 0, dict[Port, int]()
    for number in numbers:
        for port in graph.ports(number):
            pending.pop(port, None)
        for port in filter(None, graph.next_ports[number]):
            if port.node == INPUT:
                total += _size(graph, port)
            else:
                pending[port] = _size(graph, port)
        finished.append(total)
        in_flight.append(sum(pending.values()))
    runs: list[list[int]] = []
    start = done = 0
    while True:
        later = [i for i in range(start, len(numbers)) if done + share / 2 < finished[i] < total]
        if not later:
            return [*runs, numbers[start:]]
        near = [i for i in later if finished[i] <= done + share * 1.5] or later[:1]
        end = min(near, key=lambda i: (in_flight[i], abs(finished[i] - done - share)))
        runs.append(numbers[start : end + 1])
        start, done = end + 1, finished[end]
