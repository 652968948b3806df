"""A node's part in a group, whose iteration space is rows by columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from castiron.ir.graph import Computed, Map, Node, Reduce, Scan, Sort, Template, Update
from castiron.ir.index import Index, Var, coefficient, estimate, floordiv, leaves, product
from castiron.ir.layout import Shape, axes, dense_strides, offset, stride_order, unflatten
from castiron.ir.partial import Partial
from castiron.ir.scalar import Load, Scalar, rewrite, walk
from castiron.ir.target import Target
from castiron.schedule.layouts import reading_order

_LONGEST_SERIAL_SCATTER = 2048  # points for one task; a guess at where atomics become faster


class Role(Enum):
    MAP = auto()  # element by element: a Map, or an Update whose writes may happen in any order
    REDUCE = auto()  # these four need a whole row in one task
    SCAN = auto()
    SORT = auto()
    SCATTER = auto()
    SPLIT = auto()  # a Partial for each chunk of a row
    COLUMNS = auto()  # a Partial for each block of rows
    TEMPLATE = auto()

    @property
    def sweeps_alone(self) -> bool:
        return self in (Role.SCAN, Role.SORT)

    @property
    def needs_whole_rows(self) -> bool:
        return self in (Role.REDUCE, Role.SCAN, Role.SORT, Role.SCATTER)


@dataclass(frozen=True)
class Member:
    node: Computed
    role: Role
    order: tuple[int, ...]  # the axes that the group runs over, outermost first
    rows: Index | None = None  # the role fixes how many there are, or leaves it to the group
    width: Index = 0  # columns in a row
    stage: int = 0  # each stage is a pass over the row, and may read any column of earlier ones
    gathered: bool = False  # another member reads it at some other column

    @cached_property
    def extents(self) -> Shape:
        return tuple(self.node.space[axis] for axis in self.order)

    @cached_property
    def points(self) -> Index:
        return product(self.extents)

    @cached_property
    def flat(self) -> Index:
        """The number of the current point, in terms of the node's axes."""
        return self.number(axes(self.node.space))

    @property
    def is_row_value(self) -> bool:
        return self.role is Role.REDUCE or (isinstance(self.node, Map) and self.width == 1)

    @property
    def has_epilogue(self) -> bool:
        return isinstance(self.node, Template) and not self.node.is_accumulated

    @property
    def follows_data(self) -> bool:
        """Whether the node itself reads or writes at a position that comes from data and changes at every column."""
        node = self.node
        positions = [part.position for part in walk(*node.scalars) if isinstance(part, Load)]
        found = [i for at in (*positions, getattr(node, "target", ())) for i in at if isinstance(i, Scalar)]
        moving = [axis for n in self.order if isinstance(axis := axes(node.space)[n], Var)]
        return bool(moving) and any(rewrite(index, {moving[-1]: 0}) != index for index in found)

    def number(self, position: Sequence[Index]) -> Index:
        """Counts the points. Given a Reduce's own shape, which comes first, it counts the rows."""
        order = [axis for axis in self.order if axis < len(position)]
        return offset([position[axis] for axis in order], dense_strides([self.node.space[axis] for axis in order]))

    def position(self, flat: Index) -> Shape:
        """The inverse of `number`."""
        found = dict(zip(self.order, unflatten(flat, self.extents), strict=True))
        return tuple(found[axis] for axis in sorted(found))

    def row_dims(self, rows: Index) -> tuple[int, ...] | None:
        """The dimensions of the node that make up the rows, outermost first, if whole ones do."""
        leading = next((n for n in range(len(self.order) + 1) if product(self.extents[:n]) == rows), None)
        node = self.node
        if leading is None or not isinstance(node, Update):
            return None if leading is None else self.order[:leading]
        wanted = [axis for axis in (axes(node.space)[n] for n in self.order[:leading]) if isinstance(axis, Var)]
        if all(axis in node.target and node.shape[node.target.index(axis)] == axis.extent for axis in wanted):
            return tuple(map(node.target.index, wanted))
        return None

    def row_of(self, position: Shape, rows: Index, width: Index) -> Index | None:
        """The row that makes an element of the node, if any one does."""
        node = self.node
        if self.role is Role.REDUCE:
            return self.number(position)
        if isinstance(node, Partial | Template) or (isinstance(node, Update) and self.role is not Role.SCATTER):
            return None
        # Leaving the columns out also holds for a position that only a guard keeps in range.
        if (dims := self.row_dims(rows)) is not None:
            return offset([position[dim] for dim in dims], dense_strides([node.shape[dim] for dim in dims]))
        return None if isinstance(node, Update) else floordiv(self.number(position), width)


def first_member(node: Computed, strides: Mapping[Node, Shape], target: Target, deterministic: bool) -> Member:
    """How a node would run alone."""
    if isinstance(node, Map | Template):
        return Member(node, Role.MAP if isinstance(node, Map) else Role.TEMPLATE, stride_order(strides[node]))
    order = reading_order(node, strides)

    def rows_first(role: Role, row_axes: Sequence[int]) -> Member:
        batch = node.batch if isinstance(node, Partial) else ()
        ordered = tuple(sorted(order, key=lambda axis: (axis not in batch, axis not in row_axes)))
        return Member(node, role, ordered, product(node.space[axis] for axis in row_axes))

    if isinstance(node, Reduce):
        return rows_first(Role.REDUCE, range(len(node.shape)))
    if isinstance(node, Partial):
        kept = len(node.shape) - 1
        if node.by_columns:
            return rows_first(Role.COLUMNS, (*node.batch, *range(kept, len(order))))
        return rows_first(Role.SPLIT, range(kept))
    if isinstance(node, Scan | Sort):
        return rows_first(Role.SCAN if isinstance(node, Scan) else Role.SORT, range(len(order) - 1))
    assert isinstance(node, Update)
    if not node.may_collide:
        return Member(node, Role.MAP, order)
    # Points that differ along one of these axes never collide. The others run in eager's order, within one task.
    apart = [axis for axis in order if _keeps_apart(node, axes(node.space)[axis])]
    others = tuple(axis for axis in range(len(order)) if axis not in apart)
    member = Member(node, Role.SCATTER, (*apart, *others), product(node.space[axis] for axis in apart))
    many_short_rows = estimate(member.rows or 1) >= max(2, estimate(member.points) // _LONGEST_SERIAL_SCATTER)
    if target.has_atomics and not deterministic and not (member.order == order and many_short_rows):
        return Member(node, Role.MAP, order)
    return member


def _keeps_apart(update: Update, axis: Index) -> bool:
    return not isinstance(axis, Var) or any(
        not isinstance(index, Scalar)
        and isinstance(coefficient(index, axis), int)
        and {leaf for leaf in leaves(index) if isinstance(leaf, Var)} == {axis}
        for index in update.target
    )
