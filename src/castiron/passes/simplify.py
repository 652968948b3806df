"""Rewrites that remove work and change no result."""

from dataclasses import replace

from castiron.ir.builder import Builder, bind_axes, in_place_of, load, transform
from castiron.ir.graph import Graph, Map, Node, Reduce, Update
from castiron.ir.index import Index, Var, leaves, substitute
from castiron.ir.layout import axes
from castiron.ir.scalar import Apply, Const, Load, Position, Scalar, position, rewrite, select


def simplify(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node) -> Node | None:
        if isinstance(node, Update):
            return _direct_update(builder, node)
        return _one_hot_sum(builder, node) if isinstance(node, Reduce) else None

    return transform(graph, rule)


def _direct_update(builder: Builder, update: Update) -> Node | None:
    """Functionalisation writes to a view of a view by updating a copy of the outer one and then writing that back."""
    if update.op or update.mask is not None or any(isinstance(index, Scalar) for index in update.target):
        return None
    already_there = load(update.base, update.target)
    if isinstance(update.body, Load) and load(update.body.node, update.body.position) == already_there:
        return update.base
    inner = update.body.node if isinstance(update.body, Load) else None
    everywhere = axes(update.extents)
    if not isinstance(inner, Update) or update.body != Load(inner, everywhere) or inner.shape != update.extents:
        return None
    if load(inner.base, everywhere) != already_there:
        return None
    moved = dict(zip(everywhere, inner.target, strict=True))
    plain = bind_axes(inner.shape, [0 if isinstance(index, Scalar) else index for index in inner.target])
    target: list[Index | Scalar] = []
    for index, size in zip(update.target, update.shape, strict=True):
        assert not isinstance(index, Scalar)
        if not any(isinstance(moved.get(leaf), Scalar) for leaf in leaves(index)):
            target.append(substitute(index, plain))
        elif isinstance(index, Var) and index.extent == size:  # so that the check on it stays the same
            target.append(moved[index])
        else:
            return None
    if sum(isinstance(index, Scalar) for index in target) != sum(isinstance(index, Scalar) for index in inner.target):
        return None
    direct = replace(inner, shape=update.shape, base=update.base, target=tuple(target))
    return _direct_update(builder, direct) or builder.add(direct)


def _one_hot(value: Scalar, along: Var) -> tuple[Scalar, Scalar] | None:
    """If a value is zero but at one position along an axis: that position, and the value there."""
    if isinstance(value, Load) and isinstance(value.node, Map) and not value.children:
        top = value.node.body
        if isinstance(top, Apply) and top.op in ("select", "cast"):
            return _one_hot(in_place_of(value, top), along)
    elif isinstance(value, Apply) and value.op == "cast":
        found = _one_hot(value.operands[0], along)
        return found and (found[0], found[1].to(value.dtype))
    elif isinstance(value, Apply) and value.op == "select":
        test, then, otherwise = value.operands
        if isinstance(otherwise, Const) and otherwise.value == 0 and isinstance(test, Apply) and test.op == "eq":
            for here, wanted in (test.operands, test.operands[::-1]):
                if here == Position(along) and all(rewrite(part, {along: 0}) == part for part in (wanted, then)):
                    return wanted, then
    return None


def _one_hot_sum(builder: Builder, node: Reduce) -> Node | None:
    """The backward of a cross-entropy sums such a value over the whole vocabulary."""
    along = axes(node.space)[-1] if len(node.extents) == 1 and node.op == "add" else None
    found = _one_hot(node.body, along) if isinstance(along, Var) else None
    if found is None:
        return None
    wanted, value = found
    return builder.map(node.shape, lambda _: select((wanted >= 0) & (wanted < position(node.extents[0])), value + 0, 0))
