"""Finds and names the operators that only PyTorch can run, since an export has no PyTorch."""

import re
from collections.abc import Iterable, Iterator

from castiron.errors import FallbackError
from castiron.ir.graph import Call, Graph, Origin
from castiron.ir.operators import Region

_RANDOM = re.compile("dropout|rand|bernoulli")


def host_calls(graph: Graph) -> Iterator[tuple[str, Origin | None]]:
    for node in graph.nodes:
        if isinstance(node, Call) and isinstance(node.operator, Region):
            for body in node.operator.bodies:
                yield from host_calls(body)
        elif isinstance(node, Call):
            yield node.operator.name, graph.origins.get(node)


def refuse(calls: Iterable[tuple[str, Origin | None]]) -> None:
    calls = list(calls)
    if mistake := next((origin for _, origin in calls if origin and origin.refusal), None):
        raise RuntimeError(f"{mistake.refusal} (in {mistake})")
    if places := {str(origin or name): name for name, origin in calls}:
        raise FallbackError(
            f"castiron can't export this model, because only PyTorch can run {'; '.join(places)}"
            + ". If that is dropout, call model.eval() first." * any(map(_RANDOM.search, places.values()))
        )
