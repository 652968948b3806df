"""Takes the sizes out of a job, so that one multi-tensor kernel can serve tensors of many shapes.

The job is rewritten over the fewest loops in which every offset is linear. The loops' extents and the offsets'
coefficients then become symbols, which take their own values for each set of tensors. The length of a reduction may
depend on the program's own symbols, as the number of a split reduction's parts does, and then it stays as it is.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from castiron.ir.builder import Builder, bind_axes, symbols_in
from castiron.ir.graph import Computed, Input, Map, Node, Reduce
from castiron.ir.index import (
    Atom,
    Index,
    Symbol,
    Var,
    coefficient,
    estimate,
    interval,
    leaves,
    recombine,
    substitute,
    total,
)
from castiron.ir.layout import Shape, axes, offset, span
from castiron.ir.scalar import Ensure, Holds, Load, Position, Scalar, holds, rewrite
from castiron.kernels.rows.gpu_variants import VECTOR
from castiron.kernels.rows.nest import Nest, count, find_nest
from castiron.schedule.jobs import Job, Slot
from castiron.schedule.members import Member, Role

Sizes = tuple[int, ...]  # the value of each of a generic job's symbols, by its number

_MOST_LOOPS = 4  # each is a dimension of the kernel's tile
_LONGEST_REDUCTION = 1024  # one task takes all of it; a split reduction has no more parts, at a few for each processor


@dataclass(frozen=True)
class Generic:
    """The members of `job` are all over the same loops, and a Reduce has one more. Its Inputs are flat memory."""

    job: Job
    sizes: Sizes
    is_flat: bool  # it is pointwise along one loop, and reads only runs of memory and single values


def size_symbol(number: int) -> Symbol:
    return Symbol(f"size{number}", 1)


def values_of(sizes: Sequence[Index]) -> dict[Atom, Index]:
    return {size_symbol(number): size for number, size in enumerate(sizes)}


def is_candidate(job: Job) -> bool:
    """A quick test that `generalise` needs passed: static results, bounded operands, and only maps and reductions."""
    kinds = ((Map, Role.MAP), (Reduce, Role.REDUCE))
    if symbols_in(tuple(slot.strides for slot in job.slots)):
        return False
    if not all(0 < least and most < math.inf for x in job.slots for least, most in map(interval, x.shape)):
        return False
    return all(
        isinstance(x.node.numel, int) and any(isinstance(x.node, kind) and x.role is role for kind, role in kinds)
        for x in job.members
    )


def generalise(job: Job, builder: Builder) -> Generic | None:
    """Jobs that differ only in their sizes get equal generic jobs from one `builder`."""
    try:
        return _Generaliser(find_nest(job), builder).generic()
    except _IrregularError:
        return None


class _IrregularError(Exception):
    """The job has no generic form."""


def _require(condition: object) -> None:
    if not condition:
        raise _IrregularError


class _Generaliser:
    def __init__(self, nest: Nest, builder: Builder) -> None:
        self._nest, self._job, self._builder = nest, nest.job, builder
        self._sizes: list[int] = []
        self._inputs: dict[int, Input] = {}
        self._elements: dict[tuple[Node, Shape, bool], Scalar] = {}
        self._members: dict[Node, Node] = {}
        self._tests_indices = False

        self._kept, self._reduced = (nest.rows, nest.widest) if nest.whole_rows else (nest.rows + nest.widest, ())
        loops, length = self._kept + self._reduced, count(self._reduced)
        _require(len(loops) <= _MOST_LOOPS and len(self._reduced) == nest.whole_rows)
        _require(0 < interval(length)[0] and interval(length)[1] <= _LONGEST_REDUCTION)
        _require(all(isinstance(loop.extent, int) for loop in self._kept))
        _require(all(x.points == count(loops if x.role is Role.REDUCE else self._kept) for x in self._job.members))
        self._is_tiled = len(loops) > 1
        contiguous = {
            loop
            for stream in nest.streams
            for loop in loops
            if coefficient(stream.offset, loop) == 1 and leaves(stream.offset).issuperset(loops)
        }
        _require(len(contiguous) <= 2)
        # A single element is a loop of one, so that it can join longer tensors.
        self._shape = tuple((self._step if x in contiguous else self._symbol)(estimate(x.extent)) for x in self._kept)
        self._shape = self._shape or (self._symbol(1),)
        self._extents = (self._symbol(length) if isinstance(length, int) else length,) if self._reduced else ()
        space = axes(self._shape + self._extents)
        self._axes = dict(zip(self._kept, space, strict=False)) | dict.fromkeys(self._reduced, space[-1])
        self._lone_axis = 0 if self._kept else space[0]

    def _symbol(self, value: int) -> Symbol:
        self._sizes.append(value)
        return size_symbol(len(self._sizes) - 1)

    def _step(self, value: int) -> Index:
        """A size that accesses depend on. One that misaligns them stays, or it would slow down the other tensors."""
        return self._symbol(value) if value > 1 and (value % VECTOR == 0 or not self._is_tiled) else value

    def _linear(self, index: Index) -> Index:
        """An index over the nest's loops, as one over the generic job's axes."""
        steps = [*(coefficient(index, loop) for loop in self._axes), substitute(index, dict.fromkeys(self._axes, 0))]
        numbers = [step for step in steps if isinstance(step, int)]
        _require(len(numbers) == len(steps))
        *factors, start = numbers
        moving = (self._step(factor) * axis for factor, axis in zip(factors, self._axes.values(), strict=True))
        return total([*moving, start if start % VECTOR else self._step(start)])

    def _offset(self, position: Shape, strides: Shape) -> Index:
        return self._linear(offset(position, strides)) + self._lone_axis

    def _read(self, node: Input, position: Shape) -> Scalar:
        if node.argument not in self._inputs:
            shape = (self._symbol(int(interval(span(node.shape, node.strides))[1])),)
            self._inputs[node.argument] = self._builder.add(replace(node, shape=shape, strides=(1,)))
        return Load(self._inputs[node.argument], (self._offset(position, node.strides),))

    def _element(self, node: Node, position: Shape, reducing: bool) -> Scalar:
        """Any Map but a member at this very point is inlined, since its axes aren't the loops."""
        if node in self._members and not reducing and position == self._nest.positions[node][: len(position)]:
            return Load(self._members[node], axes(self._shape))
        key = node, position, reducing
        if key not in self._elements:
            if isinstance(node, Input):
                self._elements[key] = self._read(node, position)
            elif isinstance(node, Map):
                self._elements[key] = self._scalar(node.body, bind_axes(node.shape, position), reducing)
            else:
                raise _IrregularError
        return self._elements[key]

    def _scalar(self, scalar: Scalar, places: Mapping[Atom, Index], reducing: bool) -> Scalar:
        def generic(part: Scalar) -> Scalar:
            _require(not isinstance(part, Position | Ensure))
            if isinstance(part, Holds):
                self._tests_indices = True
                return holds(self._linear(recombine(part.index)))
            if isinstance(part, Load):
                _require(not part.children)
                return self._element(part.node, tuple(map(recombine, part.indices)), reducing)
            return part

        return rewrite(rewrite(scalar, places), rule=generic)

    def generic(self) -> Generic:
        job, shape, members = self._job, self._shape, []
        slots: dict[int, Slot] = {}
        for member, slot in zip(job.members, job.stores, strict=True):
            node, position = member.node, self._nest.positions[member.node]
            body = self._scalar(node.scalars[0], bind_axes(node.space, position), isinstance(node, Reduce))
            new: Computed = Map(shape, node.dtype, node.device, body)
            if isinstance(node, Reduce):
                new = replace(node, shape=shape, extents=self._extents, body=body)
            self._members[node] = new = self._builder.add(new)
            members.append(Member(new, member.role, tuple(range(len(new.space)))))
            if slot is not None:
                at = self._offset(position[: len(node.shape)], job.slots[slot].strides)
                strides = tuple(coefficient(at, axis) or 0 for axis in axes(shape) if isinstance(axis, Var))
                _require(offset(axes(shape), strides) == at)
                slots[slot] = Slot(node.dtype, shape, strides)
        slots |= {slot: Slot(node.dtype, node.shape, node.strides) for slot, node in self._inputs.items()}
        _require(len(slots) == len(job.slots))
        layouts = tuple(slots[slot] for slot in range(len(slots)))
        steps = {coefficient(stream.offset, loop) for stream in self._nest.streams for loop in self._axes}
        is_flat = not (self._is_tiled or self._reduced or self._tests_indices) and steps <= {0, 1}
        return Generic(Job(tuple(members), job.stores, layouts, job.in_place), tuple(self._sizes), is_flat)
