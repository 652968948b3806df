"""Sees an Update as a list of items, each of which is a row of terms that goes to one row of the result."""

from collections.abc import Container
from dataclasses import dataclass

from castiron.ir.builder import bind_axes, in_place_of
from castiron.ir.dtype import DType
from castiron.ir.graph import Input, Map, Node, Reduce, Template, Update
from castiron.ir.index import Index, Var, leaves, nonnegative, product, substitute
from castiron.ir.layout import Shape, axes, unflatten
from castiron.ir.scalar import Apply, Const, Ensure, Guard, Holds, Load, Position, Scalar, position, rewrite, walk

_MOST_INLINED = 16  # Maps under one scatter; it bounds the kernel's size


@dataclass(frozen=True)
class Destinations:
    """Where each item goes. The scalars are over the axes of `(items,)`. Scatters with equal ones share a sort."""

    device: str
    items: Index
    shape: Shape  # the leading dimensions of the result
    position: tuple[Scalar, ...]  # in those
    mask: Scalar | None

    @property
    def rows(self) -> Index:
        return product(self.shape)


@dataclass(frozen=True)
class RowScatter:
    update: Update
    destinations: Destinations
    columns: Index
    term: Scalar  # over the axes of `(items, columns)`, with the gathers that feed it inlined

    @property
    def item(self) -> Index:
        return axes([self.destinations.items])[0]

    @property
    def column(self) -> Index:
        return axes([self.destinations.items, self.columns])[1]

    @property
    def only_counts(self) -> bool:
        """Whether the result follows from how many items each row gets."""
        return (
            isinstance(self.term, Const)
            and (self.update.op != "add" or self.term.value == 1)
            and self.update.op != "mul"
        )


def varies_with(value: Index | Scalar, axis: Index) -> bool:
    if not isinstance(value, Scalar):
        return isinstance(axis, Var) and axis in leaves(value)
    found = (
        x.indices if isinstance(x, Load) else [x.index] if isinstance(x, Position | Holds) else [] for x in walk(value)
    )
    return any(varies_with(index, axis) for indices in found for index in indices)


def _without_broadcasts(part: Scalar) -> Scalar:
    """An index that was expanded outside the graph repeats itself by a stride of zero."""
    if not isinstance(part, Load) or not isinstance(part.node, Input) or part.children:
        return part
    return Load(
        part.node, tuple(0 if step == 0 else i for i, step in zip(part.position, part.node.strides, strict=True))
    )


def as_row_scatter(update: Update, shared: Container[Node]) -> RowScatter | None:
    """`shared` are the nodes that have several readers, or must be in memory."""
    if not update.may_collide or update.dtype is DType.BOOL or update.dtype.storage_only:
        return None
    space, split = axes(update.extents), len(update.shape)
    target = [rewrite(x, rule=_without_broadcasts) if isinstance(x, Scalar) else x for x in update.target]

    def is_column(dim: int) -> bool:
        axis = target[dim]
        if not isinstance(axis, Var) or axis.extent != update.shape[dim]:
            return False
        return not any(varies_with(x, axis) for x in (*target[:dim], *target[dim + 1 :], update.mask) if x is not None)

    while is_column(split - 1):
        split -= 1
    listing = [axis for axis in space if isinstance(axis, Var) and axis not in target[split:]]
    items, columns = product(axis.extent for axis in listing), product(update.shape[split:])
    if not all(nonnegative(size - 1) for size in (*update.extents, *update.shape)) or items == 1:
        return None
    item, column = axes([items, columns])
    places: dict[object, Index] = dict(zip(listing, unflatten(item, [axis.extent for axis in listing]), strict=True))
    places |= dict(zip(target[split:], unflatten(column, update.shape[split:]), strict=True))
    moved = bind_axes(update.extents, [places[axis] if isinstance(axis, Var) else 0 for axis in space])
    where = tuple(
        rewrite(x, moved) if isinstance(x, Scalar) else position(substitute(x, moved)) for x in target[:split]
    )
    mask = None if update.mask is None else rewrite(update.mask, moved)
    term = rewrite(update.body, moved)
    if not _is_unconditional(term, item, column):
        return None
    destinations = Destinations(update.device, items, update.shape[:split], where, mask)
    scatter = RowScatter(update, destinations, columns, _Inliner(item, column, shared).inlined(term))
    return scatter if update.op or scatter.only_counts else None


def _is_unconditional(term: Scalar, item: Index, column: Index) -> bool:
    """Whether its only checks are of gathers of whole rows, which can be made before the sort."""

    def is_awkward(gather: Load) -> bool:
        return any(varies_with(x, column) and (isinstance(x, Scalar) or varies_with(x, item)) for x in gather.position)

    parts = list(walk(term))
    gathers = (part for part in parts if isinstance(part, Load) and part.children)
    return not any(isinstance(part, Guard | Ensure) for part in parts) and not any(map(is_awkward, gathers))


class _Inliner:
    """The scheduler materialises the operands of a Template, so what should be fused is written into the term."""

    def __init__(self, item: Index, column: Index, shared: Container[Node]) -> None:
        self._item, self._column, self._shared, self._room = item, column, shared, _MOST_INLINED

    def inlined(self, term: Scalar) -> Scalar:
        return rewrite(term, rule=self._through)

    def _through(self, part: Scalar) -> Scalar:
        if not isinstance(part, Load) or not isinstance(node := part.node, Map) or part.children or not self._room:
            return part
        if not varies_with(part, self._item) or (self._column != 0 and not varies_with(part, self._column)):
            return part
        body = in_place_of(part, node.body)
        if not _is_unconditional(body, self._item, self._column) or (node in self._shared and not _only_moves(node)):
            return part
        self._room -= 1
        body = self.inlined(body)
        return body if _only_moves(node) or not any(map(self._is_unfinished, walk(body))) else part

    def _is_unfinished(self, part: Scalar) -> bool:
        """Whether it loads from a kernel that could go on to compute the Map itself, and store just that."""
        if not isinstance(part, Load) or part.children or not varies_with(part, self._item):
            return False
        is_epilogue = isinstance(part.node, Map) and varies_with(part, self._column) and part.node not in self._shared
        return is_epilogue or isinstance(part.node, Template | Reduce)


def _only_moves(node: Map) -> bool:
    """A view, a gather or a widening, which is no dearer to do again than to load."""
    body = node.body
    if isinstance(body, Apply) and body.op == "cast" and body.operands[0].dtype.size <= body.dtype.size:
        body = body.operands[0]
    return isinstance(body, Load)
