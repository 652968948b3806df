"""Value numbering of a graph that holds several calls of one module, to prove that they all compute the same."""

import hashlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from castiron.compat import operators, symbolic, tracing
from castiron.compat.joint import storage_of


def _memory(node: Node) -> int | None:
    return None if (storage := storage_of(node)) is None else hash(storage)  # its address


def _flattened(gm: GraphModule, aliases: dict[Node, Any]) -> Iterator[Node]:
    """The call nodes in order, with the bodies of autocast and grad-mode regions inlined."""
    for node in gm.graph.nodes:
        if node.op != "call_function":
            continue
        if str(node.target).startswith("wrap_with_"):
            first = next(n for n, x in enumerate(node.args) if isinstance(x, Node) and x.op == "get_attr")
            body = getattr(gm, node.args[first].target)
            aliases.update(zip(body.graph.find_nodes(op="placeholder"), node.args[first + 1 :], strict=True))
            yield from _flattened(body, aliases)
            aliases[node] = body.graph.output_node().args[0]
        elif node.target is operator.getitem and node.args[0] in aliases:
            aliases[node] = aliases[node.args[0]][node.args[1]]
        else:
            yield node


def _written(node: Node) -> list[Node]:
    arguments = node.target._schema.arguments if operators.writes_arguments(node.target) else ()  # type: ignore[union-attr]
    found: list[Node] = []
    map_arg([operators.schema_argument(node, x.name) for x in arguments if x.is_write], found.append)
    return found


def _form(node: Node) -> object:
    x = node.meta["val"]
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if str(size) != "1"]
    return x.dtype, str((x.shape, strides, x.storage_offset())), x.is_conj(), x.is_neg()


class _Numbering:
    """Two nodes get one number only if they have one value. A block of memory has the number of its last write."""

    def __init__(self, aliases: dict[Node, Any]) -> None:
        self._aliases = aliases
        self._numbers: dict[str, int] = {}
        self.values: dict[Node, int] = {}
        self.writes: dict[object, int] = {}
        self.sizes: dict[Any, Any] = {}  # a name for each symbol that is the same in every call

    def number(self, *parts: object) -> int:
        return self._numbers.setdefault(repr(parts), len(self._numbers))

    def read(self, node: Any, contents: bool = True) -> Any:
        while isinstance(node, Node) and node in self._aliases:
            node = self._aliases[node]
        if not isinstance(node, Node):
            return node
        if node.op == "get_attr":
            body = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return [part.code for part in body.modules()] if isinstance(body, GraphModule) else node.target
        if isinstance(value := node.meta.get("val"), symbolic.SYMBOLIC):
            size = symbolic.expression(value)
            if size.free_symbols <= self.sizes.keys() or node not in self.values:  # an input's is read before any call
                return size.xreplace(self.sizes)
        return self.values[node], self.writes.get(_memory(node)) if contents else None

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            memory = _memory(node)
            shared = [x for x in node.all_input_nodes if memory is not None and _memory(x) == memory]
            if written := _written(node):
                effect = self.number(str(node.target), map_arg((node.args, node.kwargs), self.read))
                self.writes.update(dict.fromkeys(map(_memory, written), effect))
            # Tracing names a tensor after the last call that returned it, such as an in-place write or a no-op cast.
            if same := [x for x in shared if _form(x) == _form(node)]:
                self._aliases[node] = same[0]
                continue
            operands = map_arg((node.args, node.kwargs), lambda x, shared=shared: self.read(x, x not in shared))  # type: ignore[misc]
            self.values[node] = self.number(str(node.target), operands)


def _sizes(inputs: Sequence[Node]) -> list[Any]:
    values = (node.meta.get("val") for node in inputs)
    sizes = (size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return [symbolic.expression(size) if isinstance(size, torch.SymInt) else sympy.Integer(0) for size in sizes]


def calls_agree(program: ExportedProgram, inputs: int, outputs: Sequence[int]) -> bool:
    """Whether every call computes the same function of its inputs.

    The program takes a marker tensor, which it writes before and after each call, and `inputs` leaves for each call. It
    returns as many leaves of each as `outputs` says. Buffers may change, since an export keeps those.

    It returns as many leaves of each as `outputs` says. Buffers may change, since an export keeps those.
    """
    aliases: dict[Node, Any] = {}
    numbering, nodes = _Numbering(aliases), list(_flattened(program.graph_module, aliases))
    specs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    targets = {node: spec.target for spec, node in specs}
    marker, *leaves = (node for node, target in targets.items() if target is None)
    given = [leaves[n * inputs : (n + 1) * inputs] for n in range(len(outputs))]
    marks = [n for n, node in enumerate(nodes) if _memory(marker) in map(_memory, _written(node))]
    changed = {_memory(x) for node in nodes for x in _written(node)}
    buffers = program.graph_signature.buffers
    constants = ((node, name) for node, name in targets.items() if name in program.constants and name not in buffers)
    literals = {
        x: program.constants[name] for x, name in constants if "lifted_tensor" in name or _memory(x) not in changed
    }
    state = [node for node, name in targets.items() if name and node not in literals and _memory(node) in changed]
    for node, target in targets.items():
        literal = literals.get(node)
        contents = target if literal is None else (_form(node), hashlib.sha256(tracing.contents(literal)).digest())
        numbering.values[node] = numbering.number(contents)
    steady = [len(set(each)) == 1 for each in zip(*map(_sizes, given), strict=True)]  # as a guard has found

    def run(call: int, when: object) -> None:
        numbering.values |= {node: numbering.number(when, n) for n, node in enumerate(given[call])}
        numbering.writes |= {_memory(node): numbering.number(when) for node in state}
        sizes = [(size, n) for n, size in enumerate(_sizes(given[call])) if when == "now" or steady[n]]
        numbering.sizes = {symbol: sympy.Symbol(f"n{n}") for size, n in reversed(sizes) for symbol in size.free_symbols}
        numbering.run(nodes[marks[call] + 1 : marks[call + 1]])

    returned, found = list(program.graph.output_node().args[0]), set()
    for call, count in enumerate(outputs):
        before = dict(numbering.writes)
        run(call, "now")
        found.add(repr([numbering.read(x) for x in (*returned[:count], *state, *given[call])]))
        numbering.writes, returned = before, returned[count:]
        run(call, call)  # for later calls, what came from this one's inputs is something else
    return len(found) == 1
