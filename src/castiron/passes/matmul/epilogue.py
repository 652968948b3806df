"""Finds the Maps that a generated matmul would compute too, and what they cost."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from castiron.ir.graph import Contract, Graph, Map, Node, Reduce
from castiron.ir.scalar import OPERATIONS, Apply, Load, walk
from castiron.schedule.inlining import size_in_bytes

LONGEST_EPILOGUE = 24  # nodes, and as many for a prologue; it only bounds the time of this analysis


def readers_in(graph: Graph) -> dict[Node, list[Node | None]]:
    """None stands for the graph's caller."""
    readers: dict[Node, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for source in node.sources:
            readers[source].append(node)
    for node in (*(output.node for output in graph.outputs), *(value for _, value in graph.writes)):
        readers[node].append(None)
    return readers


def _is_elementwise(reader: Node | None, source: Node) -> bool:
    if not isinstance(reader, Map) or reader.is_view or reader.numel != source.numel:
        return False
    loads = [part for part in walk(reader.body) if isinstance(part, Load) and part.node is source]
    return len(loads) == 1 and not loads[0].children


def epilogue_of(node: Node, readers: Mapping[Node, Sequence[Node | None]]) -> tuple[Map, ...]:
    chain = [node]
    for source in chain:
        found = (reader for reader in readers[source] if reader not in chain and _is_elementwise(reader, source))
        chain += [reader for reader in found if reader is not None][: LONGEST_EPILOGUE - len(chain)]
    return tuple(reader for reader in chain if isinstance(reader, Map))


def saved_bytes(node: Contract, last: Node, chain: Sequence[Map], readers: Mapping[Node, Sequence[Node | None]]) -> int:
    """`last` is what the library would store."""
    rest = [member for member in chain if member is not last]
    if not rest or any(isinstance(reader, Reduce) for member in rest for reader in readers[member]):
        return 0  # a reduction that follows takes the Maps into its own kernel
    return size_in_bytes(last) * (1 + all(reader in rest for reader in readers[last]))


def epilogue_ops(chain: Sequence[Map]) -> int:
    """Operations for each result. What is the same down a column counts a quarter, as a thread has several rows."""
    quarters = 0
    for member in chain:
        for part in (part for part in walk(member.body) if isinstance(part, Apply)):
            whole = any(isinstance(x, Load) and x.node.numel == member.numel for x in walk(part))
            quarters += (OPERATIONS[part.op].cost if part.op in OPERATIONS else 1) * (4 if whole else 1)
    return quarters // 4


def result_bytes(nodes: Sequence[Node], chain: Sequence[Map], readers: Mapping[Node, Sequence[Node | None]]) -> int:
    """What a generated kernel reads and writes at each place of its result, beside the operands."""
    inside = {*nodes, *chain}
    read = {x for member in chain for x in member.sources if x not in inside and x.numel == nodes[0].numel}
    narrowest = min(x.dtype.size for x in inside)  # a later kernel would rather widen a value again than read it wide
    stored = [
        x for x in inside if not inside.issuperset(readers[x]) and (x.dtype.size == narrowest or None in readers[x])
    ]
    return max(sum(x.dtype.size for x in stored), narrowest) + sum(x.dtype.size for x in read)
