"""The minimum cut of a flow network, by Dinic's algorithm."""

import math
from collections import defaultdict
from collections.abc import Hashable

UNCUTTABLE = math.inf


class Network:
    """Directed edges with capacities. Edge `i ^ 1` is the way back along edge `i`."""

    def __init__(self) -> None:
        self._leaving: dict[Hashable, list[int]] = defaultdict(list)
        self._head: list[Hashable] = []
        self._room: list[float] = []

    def connect(self, tail: Hashable, head: Hashable, capacity: float = UNCUTTABLE) -> None:
        self._leaving[tail].append(len(self._head))
        self._leaving[head].append(len(self._head) + 1)
        self._head += (head, tail)
        self._room += (capacity, 0)

    def sink_side(self, source: Hashable, sink: Hashable) -> set[Hashable]:
        """Returns the nodes beyond the minimum cut that lies nearest to the sink."""
        while source in (distance := self._distances_to(sink)):
            self._saturate(source, sink, distance)
        return set(distance)

    def _distances_to(self, sink: Hashable) -> dict[Hashable, int]:
        distance, queue = {sink: 0}, [sink]
        for node in queue:
            for edge in self._leaving[node]:
                if self._room[edge ^ 1] and (tail := self._head[edge]) not in distance:
                    distance[tail] = distance[node] + 1
                    queue.append(tail)
        return distance

    def _saturate(self, source: Hashable, sink: Hashable, distance: dict[Hashable, int]) -> None:
        """Fill every shortest path."""
        head, room = self._head, self._room
        untried: dict[Hashable, list[int]] = {}
        path: list[int] = []
        while True:
            node = head[path[-1]] if path else source
            if node == sink:
                amount = min(room[edge] for edge in path)
                if amount == UNCUTTABLE:
                    raise ValueError("no cut separates the source from the sink")
                for edge in path:
                    room[edge] -= amount
                    room[edge ^ 1] += amount
                path.clear()
                continue
            if node not in untried:
                untried[node] = self._leaving[node].copy()
            edges, nearer = untried[node], distance[node] - 1
            while edges and not (room[edges[-1]] and distance.get(head[edges[-1]]) == nearer):
                edges.pop()
            if edges:
                path.append(edges[-1])
            elif path:
                del distance[node]  # a dead end
                path.pop()
            else:
                return
