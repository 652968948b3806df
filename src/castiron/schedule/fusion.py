"""Whether some members can share a kernel, and in which stages they then run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from castiron.ir.graph import Map, Node, Update
from castiron.ir.index import Index, Var, estimate, exact_quotient, floordiv, leaves
from castiron.ir.layout import axes
from castiron.ir.products import Product
from castiron.ir.target import Target
from castiron.schedule.layouts import steps
from castiron.schedule.members import Member, Role
from castiron.schedule.reads import Access, Footprints, plain_position
from castiron.schedule.splitting import Partial


def rows_of(members: Sequence[Member]) -> Index:
    """A group that is all element by element counts as one row."""
    return next((member.rows for member in members if member.rows is not None), 1)


def _same_element(reader: Member, access: Access, writer: Member) -> bool:
    direct = isinstance(writer.node, Map) or writer.role is Role.TEMPLATE
    return direct and reader.points == writer.points and writer.number(access.position) == reader.flat


def _one_template(members: Sequence[Member]) -> bool:
    match [member for member in members if member.role is Role.TEMPLATE]:
        case [Member(node=Product() as first, order=order), second]:
            return first.pairs_with(second.node) and order == second.order
        case found:
            return len(found) < 2


def _widths(members: Sequence[Member], target: Target) -> list[Index] | None:
    roles = {member.role for member in members} - {Role.MAP}
    rows = rows_of(members)
    if any(member.rows not in (None, rows) for member in members):
        return None
    if len(roles) > 1 and roles & {Role.SPLIT, Role.TEMPLATE} or not _one_template(members):
        return None
    found = [exact_quotient(member.points, rows) for member in members]
    widths = [width for width in found if width is not None]
    if len(widths) < len(members) or len({m.node.shape[0] for m in members if isinstance(m.node, Partial)}) > 1:
        return None
    if not any(role.needs_whole_rows for role in roles):
        return widths if len(set(widths)) == 1 else None
    # Whole rows limit how many tasks there are, which must not slow down work that could spread further.
    needed = max(estimate(w) for m, w in zip(members, widths, strict=True) if m.role.needs_whole_rows)
    limit = max(2 * needed, 32768 if estimate(rows) >= 2 * target.processors else 2048)
    if any(estimate(width) > limit for width in widths):
        return None
    partials = [member.node for member in members if isinstance(member.node, Partial)]
    if partials and estimate(partials[0].shape[0]) * 2 < target.processors and estimate(rows) * needed > 1 << 18:
        return None
    return widths


def arrange(
    members: Sequence[Member], footprints: Footprints, bases: Mapping[Node, Node], target: Target
) -> list[Member] | None:
    """The members, given in the graph's order, with their widths and stages. None if they can't run together.

    `bases` has the private base of each Update.
    """
    widths = _widths(members, target)
    if widths is None:
        return None
    rows = rows_of(members)
    whole_rows = any(member.role.needs_whole_rows for member in members)
    placed: dict[Node, Member] = {}
    for member, width in zip(members, widths, strict=True):
        node, stage = member.node, 0
        reads = [(access, True) for access in footprints[node].accesses if access.node in placed]
        if isinstance(node, Update) and bases.get(node) in placed:
            reads.append((Access(bases[node], plain_position(node.target, node.shape)), False))
        if reads and member.role is Role.TEMPLATE:
            return None
        for access, is_load in reads:
            writer = placed[access.node]
            if is_load and _same_element(member, access, writer):
                stage = max(stage, writer.stage + (member.role.sweeps_alone and not writer.is_row_value))
            elif whole_rows and writer.row_of(access.position, rows, writer.width) == floordiv(member.flat, width):
                if not is_load and (writer.is_row_value or member.role is not Role.SCATTER):
                    return None
                stage = max(stage, writer.stage + (writer.role is Role.REDUCE or not writer.is_row_value))
                placed[access.node] = replace(writer, gathered=not writer.is_row_value)
            else:
                return None
        placed[node] = replace(member, width=width, stage=stage, gathered=False)
    return list(placed.values())


def reorderings(members: Sequence[Member], others: Sequence[Member], footprints: Footprints) -> Iterator[list[Member]]:
    """`members` with their loops in another order, one that follows how they read `others` or are read by them."""
    first = members[0]
    if any(m.role is not Role.MAP or (m.order, m.node.space) != (first.order, first.node.space) for m in members):
        return
    ours, theirs = {m.node: m for m in members}, {m.node: m for m in others}
    weights = []
    for member in members:
        for access in footprints[member.node].accesses:
            if access.node in theirs and not isinstance(access.node, Update | Partial):
                weights.append(steps(theirs[access.node].number(access.position), axes(member.node.space)))
    for other in others:
        for access in footprints[other.node].accesses:
            if isinstance(access.node, Map) and access.node in ours:
                moving = [[leaf for leaf in leaves(index) if isinstance(leaf, Var)] for index in access.position]
                weights.append([min(steps(other.flat, variables), default=0) for variables in moving])
    for order in dict.fromkeys(tuple(sorted(first.order, key=lambda axis: -w[axis])) for w in weights):
        if order != first.order:
            yield [replace(member, order=order) for member in members]
