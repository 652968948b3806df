"""The minifier: reduces an ATen graph to a few operators that still fail, and writes them out as a script."""

import operator
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from castiron.jit.failure import graph_source

_FEW = 24  # operators, among which it is worth trying to leave out each one

_SCRIPT = '''"""Operators that castiron compiled wrongly. Import any custom operator or lowering that they need."""

import sys
from math import inf, nan
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import device

import castiron

{graph}
verdict = castiron.verify(graph, *torch.load(Path(__file__).with_name("inputs.pt")), **{settings!r})
print(verdict)
sys.exit(0 if verdict else 1)
'''


@dataclass(frozen=True)
class Subgraph:
    """Some operators of a graph as a graph of their own. What the others computed arrives as arguments."""

    operators: Sequence[Node]
    gm: GraphModule
    args: list[Any]

    def save(self, settings: Mapping[str, Any]) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="castiron_verify_"))
        torch.save([x.detach() if isinstance(x, torch.Tensor) else x for x in self.args], folder / "inputs.pt")
        script = _SCRIPT.format(graph=graph_source(self.gm, "graph"), settings=dict(settings))
        (folder / "reproduce.py").write_text(script, encoding="utf-8")
        return folder / "reproduce.py"


def _cut(gm: GraphModule, values: Mapping[Node, Any], operators: Sequence[Node]) -> Subgraph:
    def is_tensor(node: Node) -> bool:
        return isinstance(values[node], torch.Tensor)

    inside = {*operators, *(user for node in operators for user in node.users if user.target is operator.getitem)}
    given = {node for node in gm.graph.find_nodes(op="placeholder") if not is_tensor(node)}
    for node in reversed(gm.graph.nodes):
        for source in node.all_input_nodes if node in inside else ():
            if source not in inside:
                (given if source.op == "placeholder" or (is_tensor(source) and "val" in source.meta) else inside).add(
                    source
                )
    graph, moved = Graph(), {}
    arguments = [node for node in gm.graph.nodes if node in given]
    for node in arguments:
        moved[node] = graph.placeholder(node.name)
        moved[node].meta["val"] = node.meta["val"]
    kept = [node for node in gm.graph.nodes if node in inside]
    for node in kept:
        moved[node] = graph.node_copy(node, moved.__getitem__)
    graph.output(tuple(moved[node] for node in kept if is_tensor(node) and not inside.issuperset(node.users)))
    return Subgraph(operators, GraphModule(gm, graph), [values[node] for node in arguments])


def _bisect(most: int, enough: Callable[[int], bool]) -> int:
    """A small count that is enough, given that `most` is. Small ones are cheaper, so they are tried first."""
    low, high = 0, 1
    while high < most and not enough(high):
        low, high = high, 4 * high
    high = min(high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def minify(gm: GraphModule, values: Mapping[Node, Any], fails: Callable[[Subgraph], bool]) -> Subgraph:
    """The earliest few operators that fail by themselves, or else all of them."""
    chosen = [node for node in gm.graph.nodes if node.op == "call_function" and node.target is not operator.getitem]

    def enough(operators: Sequence[Node]) -> bool:
        return bool(operators) and fails(_cut(gm, values, operators))

    chosen = chosen[: _bisect(len(chosen), lambda count: enough(chosen[:count]))]
    chosen = chosen[len(chosen) - _bisect(len(chosen), lambda count: enough(chosen[-count:])) :]
    for node in chosen[1:-1] if len(chosen) <= _FEW else ():
        if enough(rest := [other for other in chosen if other is not node]):
            chosen = rest
    return _cut(gm, values, chosen)
