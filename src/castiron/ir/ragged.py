"""Grouped matmuls whose groups are consecutive runs of one dimension, the ragged one, with their ends in a tensor."""

from dataclasses import dataclass
from typing import Literal

from castiron.ir.builder import Builder, bind_axes, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Map, Node, Template
from castiron.ir.index import Index
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Apply, Scalar, apply, const, guard, holds, position, rewrite, select

# How two columns of a matmul meet in its epilogue, as a gate does with what it gates.
Pairing = Literal["halves", "interleaved"]


def paired_column(pairing: Pairing, pairs: Index, pair: Index, part: int) -> Index:
    return pair + part * pairs if pairing == "halves" else 2 * pair + part


@dataclass(frozen=True, eq=False, repr=False)
class Ragged(Template):
    """Float32 sums along K of left * right. The last axis of its space is K.

    `end` is an int64 that depends on the group alone. Ends ascend, from zero up to the length of the ragged dimension.
    """

    size_k: Index
    end: Scalar
    left: Scalar
    right: Scalar

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return self.left, self.right, self.end

    @property
    def sizes(self) -> Shape:
        """The number of groups, M, N and K."""
        raise NotImplementedError

    @property
    def length(self) -> Index:
        """Of the ragged dimension."""
        return self.shape[0] if isinstance(self, RaggedM) else self.size_k

    def place(self, group: Index, m: Index, n: Index, k: Index) -> Shape:
        """The position in its space."""
        raise NotImplementedError

    def at(self, scalar: Scalar, group: Index = 0, m: Index = 0, n: Index = 0, k: Index = 0) -> Scalar:
        return rewrite(scalar, bind_axes(self.space, self.place(group, m, n, k)))


@dataclass(frozen=True, eq=False, repr=False)
class RaggedM(Ragged):
    """Each group of rows has a matrix of its own. Rows past the last end are zero.

    Its space is the shape, then groups, columns of a matrix, and K. One kernel gives several selections of columns:
    all of them, one `part` of each pair, or, where the shape is twice as wide as a matrix, all of them twice.
    """

    groups: Index
    columns: Index
    pairing: Pairing | None = None
    part: int | None = None

    @property
    def space(self) -> Shape:
        return (*self.shape, self.groups, self.columns, self.size_k)

    @property
    def sizes(self) -> Shape:
        return self.groups, self.shape[0], self.columns, self.size_k

    @property
    def computation(self) -> object:
        return self.sizes, self.scalars, self.pairing

    def place(self, group: Index, m: Index, n: Index, k: Index) -> Shape:
        return m, 0, group, n, k

    def decompose(self, builder: Builder) -> Node:
        shape = self.sizes[:3]
        at = axes((*shape, self.size_k))
        left, right = (self.at(x, *at).to(self.dtype) for x in (self.left, self.right))
        sums = builder.add(Contract(shape, self.dtype, self.device, (self.size_k,), left, right))

        def has_ended(row: Shape, group: Shape) -> Scalar:
            return (self.at(self.end, *group) <= position(row[0])).to(DType.I64)

        passed = builder.reduce("add", self.shape[:1], [self.groups], has_ended)

        def result(at: Shape) -> Scalar:
            group, column = load(passed, at[:1]), at[1] % self.columns
            if self.pairing and self.part is not None:
                column = paired_column(self.pairing, self.shape[1], at[1], self.part)
            value = load(sums, (apply("min", group, position(self.groups - 1)), at[0], column))
            return select(group < position(self.groups), value, 0)

        return builder.map(self.shape, result)


@dataclass(frozen=True, eq=False, repr=False)
class RaggedK(Ragged):
    """A matrix for each group, which sums that group's part of K, as the gradient of a RaggedM's matrices does."""

    @property
    def space(self) -> Shape:
        return (*self.shape, self.size_k)

    @property
    def sizes(self) -> Shape:
        return self.space

    def place(self, group: Index, m: Index, n: Index, k: Index) -> Shape:
        return group, m, n, k

    def decompose(self, builder: Builder) -> Node:
        group, *_, k = axes(self.space)
        start = guard(holds(group - 1), self.at(self.end, group - 1), 0)
        within = (start <= position(k)) & (position(k) < self.end)
        left, right = (select(within, x.to(self.dtype), 0) for x in (self.left, self.right))
        return builder.add(Contract(self.shape, self.dtype, self.device, (self.size_k,), left, right))


@dataclass(frozen=True, eq=False, repr=False)
class Candidates(Map):
    """A value that both a generated kernel and a library call give, until a pass keeps one. Its body selects one."""

    @staticmethod
    def body_of(generated: Scalar, library: Scalar) -> Scalar:
        return Apply("select", (const(True, DType.BOOL), generated, library), generated.dtype)

    @property
    def generated(self) -> Scalar:
        return self.body.children[1]

    @property
    def library(self) -> Scalar:
        return self.body.children[2]
