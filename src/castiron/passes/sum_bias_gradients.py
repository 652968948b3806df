"""The gradient of a broadcast attention bias is summed by the flash backward, and so never has the scores' size."""

from dataclasses import replace

from castiron.ir.attention_gradient import AttentionGradient
from castiron.ir.builder import Builder, in_place_of, load, transform
from castiron.ir.formulas import number_of
from castiron.ir.graph import Graph, Map, Node, Reduce
from castiron.ir.index import Atom, Index, Var, leaves, product
from castiron.ir.layout import axes
from castiron.ir.scalar import Apply, Load, Scalar, rewrite, walk


def sum_bias_gradients(graph: Graph) -> Graph:
    """The sums are atomic, so this isn't for deterministic mode."""
    bodies: dict[Node, Scalar] = {}  # of the Maps that read such a gradient, written out down to it

    def opened(scalar: Scalar) -> Scalar:
        def through(part: Scalar) -> Scalar:
            is_open = isinstance(part, Load) and part.node in bodies and not part.children
            return in_place_of(part, bodies[part.node]) if is_open and isinstance(part, Load) else part

        return rewrite(scalar, rule=through)

    def rule(builder: Builder, node: Node) -> Node | None:
        if not isinstance(node, Map | Reduce) or not any(x in bodies or _is_bias(x) for x in node.sources):
            return None
        if isinstance(node, Reduce):
            return _summed(builder, node, opened(node.body)) if node.op == "add" else None
        node = builder.add(node)
        if _read_of(body := opened(node.body)) is not None:
            bodies[node] = body
        return node

    return transform(graph, rule) if any(map(_is_bias, graph.nodes)) else graph


def _is_bias(node: Node) -> bool:
    return isinstance(node, AttentionGradient) and node.of == "bias" and node.shape == node.pairs


def _read_of(body: Scalar) -> Load | None:
    """The one element of a gradient that the body reads, if it is zero wherever that is: skipped tiles add nothing."""
    reads = [part for part in walk(body) if isinstance(part, Load) and _is_bias(part.node)]

    def vanishes(part: Scalar) -> bool:
        match part:
            case Apply("cast" | "mul" | "neg", operands):
                return any(map(vanishes, operands))
            case Apply("select", (_, *branches)):
                return all(map(vanishes, branches))
        return part in reads or number_of(part) == 0

    return reads[0] if len(reads) == 1 and not reads[0].children and vanishes(body) else None


def _summed(builder: Builder, node: Reduce, body: Scalar) -> Node | None:
    if (read := _read_of(body)) is None or not isinstance(gradient := read.node, AttentionGradient):
        return None
    if node.dtype is not gradient.dtype or product(node.space) != gradient.numel:
        return None
    # Each of the sum's axes must count through one or two of the pairs' axes, as that of the heads does.
    back: dict[Atom, Index] = {}
    kept: list[bool] = []
    for index, axis, size in zip(read.indices, gradient.pair_axes, gradient.pairs, strict=True):
        variables = [leaf for leaf in leaves(index) if isinstance(leaf, Var)]
        if len(variables) != (size != 1):
            return None
        back |= {var: back.get(var, 0) * size + axis for var in variables}
        kept.append(all(var in axes(node.shape) for var in variables))
    if set(back) != set(axes(node.space)) - {0} or rewrite(read, back) != Load(gradient, gradient.pair_axes):
        return None
    whole = Load(gradient, gradient.pair_axes)
    term = rewrite(rewrite(body, back), rule=lambda part: gradient.term if part == whole else part)
    shape = tuple(size if is_kept else 1 for size, is_kept in zip(gradient.pairs, kept, strict=True))
    summed = builder.add(replace(gradient, shape=shape, term=term))
    at = [index if is_kept else 0 for index, is_kept in zip(read.indices, kept, strict=True)]
    return builder.map(node.shape, lambda _: load(summed, at))
