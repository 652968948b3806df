"""Fusion legality: whether members can share a kernel, and in which stages. A refusal is a reason for `explain`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from castiron.ir.graph import Map, Node, Template, Update
from castiron.ir.index import Index, Var, estimate, exact_quotient, floordiv, leaves, product
from castiron.ir.layout import axes
from castiron.ir.matmul import Matmul
from castiron.ir.partial import Moments, Partial
from castiron.ir.target import Target
from castiron.schedule.footprints import Access, Footprints, plain_position
from castiron.schedule.layouts import steps
from castiron.schedule.members import Member, Role

# Guesses at how much parallelism a fusion may give up.
_WIDEST_ROW = 32768  # elements for one task, where there are at least two rows for each processor
_WIDEST_OF_FEW_ROWS = 2048  # where there are fewer
_SMALL_WORK = 1 << 18  # elements; for no more, a launch costs more than idle processors do


def rows_of(members: Sequence[Member]) -> Index:
    """A group that is all element by element counts as one row."""
    return next((member.rows for member in members if member.rows is not None), 1)


def _same_element(reader: Member, access: Access, writer: Member) -> bool:
    direct = isinstance(writer.node, Map) or writer.has_epilogue
    return direct and reader.points == writer.points and writer.number(access.position) == reader.flat


def _one_template(members: Sequence[Member]) -> bool:
    match [member for member in members if member.role is Role.TEMPLATE]:
        case [Member(node=Matmul() as first, order=order), second]:
            return first.pairs_with(second.node) and order == second.order
        case found:
            # An epilogue is at one point of all the results that it can read, so those must be numbered alike.
            is_one = len({member.node.computation for member in found if isinstance(member.node, Template)}) < 2
            found = [member for member in found if member.has_epilogue]
            return is_one and len({(x.points, x.order) for x in found}) == len({x.points for x in found})


def _sums_in_epilogue(members: Sequence[Member], partials: Sequence[Partial]) -> bool:
    """Whether the only reductions are down the columns of a template that can do those."""
    if any(member.role not in (Role.MAP, Role.TEMPLATE, Role.COLUMNS) for member in members):
        return False
    node, order = next((x.node, x.order) for x in members if isinstance(x.node, Template))
    is_innermost = [axis for axis in order if node.shape[axis] != 1][-1:] == [node.column_axis]
    return is_innermost and all(not x.batch and product(x.shape[1:]) == node.summed_width for x in partials)


def _widths(members: Sequence[Member], target: Target) -> list[Index] | str:
    roles = {member.role for member in members} - {Role.MAP}
    rows = rows_of(members)
    if not _one_template(members):
        return "each has its own matmul or attention, and a kernel holds only one"
    partials = [member.node for member in members if isinstance(member.node, Partial)]
    if len(roles) > 1 and Role.TEMPLATE in roles and not _sums_in_epilogue(members, partials):
        return "a matmul or attention works tile by tile, and a reduction, scan or sort needs whole rows"
    if other := next((member for member in members if member.rows not in (None, rows)), None):
        return f"they work on different rows: {rows} in one, and {other.rows} in the other"
    parts, whole_rows = {node.parts for node in partials}, any(role.needs_whole_rows for role in roles)
    needs_registers = any(node.batch or isinstance(node, Moments) for node in partials)
    is_mixed = (len(roles) > 1 and Role.SPLIT in roles) or (whole_rows and needs_registers)
    if len(parts) > 1 or len({node.batch_size for node in partials}) > 1 or is_mixed:
        return "their reductions are split across threads or thread blocks in different ways"
    widths = [width for member in members if (width := exact_quotient(member.points, rows)) is not None]
    results = {exact_quotient(member.points, rows) for member in members if member.role is Role.TEMPLATE}
    loops = results or set(widths[:1])
    if len(widths) < len(members) or not (whole_rows or set(widths).issubset(loops)):
        return "they work on different numbers of elements, so no loop fits both"
    if not whole_rows:
        return widths
    needed = max(estimate(w) for m, w in zip(members, widths, strict=True) if m.role.needs_whole_rows)
    limit = max(2 * needed, _WIDEST_ROW if estimate(rows) >= 2 * target.processors else _WIDEST_OF_FEW_ROWS)
    few_parts = (
        any(estimate(count) * 2 < target.processors for count in parts) and estimate(rows) * needed > _SMALL_WORK
    )
    if few_parts or any(estimate(width) > limit for width in widths):
        return "one needs whole rows in each thread or thread block, which would leave the other too little parallelism"
    return widths


def assign_stages(
    members: Sequence[Member], footprints: Footprints, bases: Mapping[Node, Node], target: Target
) -> list[Member] | str:
    """The members, given in the graph's order, with their widths and stages. Or else why they can't run together.

    `bases` has the private base of each Update.
    """
    nodes = {member.node for member in members}
    loads = [[access for access in footprints[member.node].accesses if access.node in nodes] for member in members]
    if any(found and member.role is Role.TEMPLATE for member, found in zip(members, loads, strict=True)):
        return "a matmul or attention reads each element of its operand many times, so the operand is materialised"
    if any(isinstance(access.node, Partial) for found in loads for access in found):
        return "the producer is a split reduction, and the consumer combines its partial results"
    widths = _widths(members, target)
    if isinstance(widths, str):
        return widths
    rows = rows_of(members)
    whole_rows = any(member.role.needs_whole_rows for member in members)
    placed: dict[Node, Member] = {}
    for member, width, found in zip(members, widths, loads, strict=True):
        node, stage, reads = member.node, 0, [(access, True) for access in found]
        if isinstance(node, Update) and bases.get(node) in placed:
            reads.append((Access(bases[node], plain_position(node.target, node.shape)), False))
        for access, is_load in reads:
            writer = placed[access.node]
            if is_load and _same_element(member, access, writer):
                stage = max(stage, writer.stage + (member.role.sweeps_alone and not writer.is_row_value))
            elif whole_rows and writer.row_of(access.position, rows, writer.width) == floordiv(member.flat, width):
                if not is_load and (writer.is_row_value or member.role is not Role.SCATTER):
                    return "the consumer updates the producer's result in place, so that must be complete first"
                stage = max(stage, writer.stage + (writer.role is Role.REDUCE or not writer.is_row_value))
                placed[access.node] = replace(writer, gathered=not writer.is_row_value)
            else:
                return "the consumer reads across threads or thread blocks, as a transpose, a shift or a gather does"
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
