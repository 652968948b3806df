"""Minimum cut by augmenting paths, tuned for networks in which most vertices are a few edges from the sink."""

from collections import defaultdict, deque
from collections.abc import Hashable

UNCUTTABLE = 1 << 200


class FlowNetwork:
    def __init__(self) -> None:
        self._capacity: defaultdict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        self._supply: dict[Hashable, int] = {}
        self._sinks: set[Hashable] = set()

    def connect(self, start: Hashable, end: Hashable, cost: int = UNCUTTABLE) -> None:
        """`cost` is paid if `start` is on the source's side and `end` isn't."""
        self._capacity[start][end] = self._capacity[start].get(end, 0) + cost
        self._capacity[end].setdefault(start, 0)

    def from_source(self, vertex: Hashable, cost: int = UNCUTTABLE) -> None:
        self._supply[vertex] = self._supply.get(vertex, 0) + cost

    def to_sink(self, vertex: Hashable) -> None:
        self._sinks.add(vertex)

    def source_side(self) -> set[Hashable]:
        """The smallest source side of any minimum cut. This consumes the network's capacities."""
        settled: set[Hashable] = set()  # a vertex that can't reach the sink never will, so searches stay local
        for start, supply in self._supply.items():
            while supply and start not in settled:
                end, parents = self._search(start, settled)
                if end is None:
                    settled.update(parents)
                    break
                path = []
                while end != start:
                    path.append((parents[end], end))
                    end = parents[end]
                flow = min([supply, *(self._capacity[a][b] for a, b in path)])
                for a, b in path:
                    self._capacity[a][b] -= flow
                    self._capacity[b][a] += flow
                supply -= flow
        return settled

    def _search(self, start: Hashable, settled: set[Hashable]) -> tuple[Hashable, dict[Hashable, Hashable]]:
        """Breadth-first search. Returns the nearest sink or None, and each visited vertex's parent."""
        parents: dict[Hashable, Hashable] = {start: start}
        pending = deque([start])
        while pending:
            vertex = pending.popleft()
            if vertex in self._sinks:
                return vertex, parents
            for other, capacity in self._capacity[vertex].items():
                if capacity and other not in parents and other not in settled:
                    parents[other] = vertex
                    pending.append(other)
        return None, parents
