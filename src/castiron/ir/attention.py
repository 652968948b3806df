"""Attention, as a node whose kernel never stores the scores: flash attention, with an online softmax."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from castiron.ir.builder import Builder, bind_axes, load
from castiron.ir.dtype import DType
from castiron.ir.formulas import TRUE
from castiron.ir.graph import Contract, Map, Node, Template, fields_of
from castiron.ir.index import Index, Var, estimate, interval, product
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Apply, Const, Scalar, apply, position, rewrite, select, walk

WIDEST_GPU_HEAD = 256  # channels whose accumulators fit in a thread block's registers
_TINY = 1 << 14  # multiplications; so few are done as a reduction, which fuses with its neighbours; a guess
_LEAST_ROW_AXIS = 32  # rows; a shorter axis would leave a tile of queries part empty; a guess
MODIFIED = -1  # the number of the Score that stands for the whole score, or for its exponential


@dataclass(frozen=True, eq=False)
class Score(Scalar):
    """In the scalars of an attention, the sum of queries[number] * keys[number]."""

    number: int
    dtype: DType

    @property
    def label(self) -> object:
        return self.number, self.dtype


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scored(Template):
    """A template whose kernel scores one tile of pairs after another: its own rows against a step of the others.

    A mask with no simple ranges is summarised by `tile`, which has so many rows and steps. `tiles` then gives, for a
    row, how many of its tiles are wholly `visible`, how many count at all, and at each tile's first step which tile
    comes in that place. The wholly visible come first. Where a pair isn't visible, its score is `hidden`.
    """

    score: Scalar
    start: Scalar  # the steps that a row needs; both are int64, and either may be out of range
    stop: Scalar
    visible: Scalar = TRUE
    hidden: Scalar | None = None
    tile: tuple[int, ...] = ()
    tiles: tuple[Scalar, ...] = ()

    @property
    def steps(self) -> Index:
        raise NotImplementedError

    @property
    def channels(self) -> Shape:
        """The widths of its operands."""
        raise NotImplementedError

    @property
    def step_axis(self) -> Index:
        raise NotImplementedError

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        mask = () if self.hidden is None else (self.hidden, *self.tiles)
        return self.score, self.start, self.stop, self.visible, *mask

    @property
    def masked_score(self) -> Scalar:
        return self.score if self.hidden is None else select(self.visible, self.score, self.hidden)

    @property
    def sees_all(self) -> bool:
        return self.start == position(0) and self.stop == position(self.steps)


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Scored):
    """Each row of the result is a weighted sum of the values of the keys from `start` to below `stop`.

    The space is the shape, then an axis that counts the keys, one along a value, and one along each pair of a query
    and a key. No scalar mentions the last axis of the shape. Each may be computed for keys that are out of
    a row's range too. A kernel may round the weights to the dtype of the values.

    With `softmax`, the weights are the softmax of `score`, and a row whose scores are all -inf is filled with `empty`.
    `weight` may then scale each, as dropout does. Without, `weight` makes them from the scores, and gives zero for
    -inf. A softmax has two more results, each one column wide: "max" is the row's
    largest score, and "sum" is the sum of exp(score - largest).
    """

    length: Index
    width: Index
    head_dims: Shape
    queries: tuple[Scalar, ...]
    keys: tuple[Scalar, ...]
    value: Scalar
    weight: Scalar
    softmax: bool = True
    empty: float = 0.0
    result: Literal["values", "max", "sum"] = "values"
    transposed: bool = False  # in a gradient, the rows are the softmax's keys

    @property
    def steps(self) -> Index:
        return self.length

    @property
    def channels(self) -> Shape:
        return self.width, *self.head_dims

    @property
    def step_axis(self) -> Index:
        return axes(self.space)[len(self.shape)]

    @property
    def space(self) -> Shape:
        return (*self.shape, self.length, self.width, *self.head_dims)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (*super().scalars, self.weight, self.value, *self.queries, *self.keys)

    @cached_property
    def computation(self) -> object:
        return tuple((fields_of(self) | {"shape": self.shape[:-1], "result": None}).values())

    @property
    def statistics(self) -> tuple["Attention", "Attention"]:
        shape = (*self.shape[:-1], 1)
        return replace(self, shape=shape, result="max"), replace(self, shape=shape, result="sum")

    @cached_property
    def row_axes(self) -> tuple[int, ...]:
        """Axes of the shape along which rows have the same keys and values: the last such, and more if it is short."""
        found = enumerate(axes(self.shape)[:-1])
        shared = tuple(n for n, axis in found if axis != 0 and not mentions(axis, self.value, *self.keys))
        return shared[-1:] if shared and estimate(self.shape[shared[-1]]) >= _LEAST_ROW_AXIS else shared

    def at(self, row: Shape, key: Index = 0, along: Index = 0) -> Shape:
        """A position in the space. `along` runs along a value, a query or a key, whichever is asked for."""
        return (*row, 0, key, *[along] * (1 + len(self.head_dims)))

    def decompose(self, builder: Builder) -> Node:
        builder.device = self.device
        rows, dtype = self.shape[:-1], self.dtype
        lowest = dtype.lowest

        def moved(scalar: Scalar, row: Shape, key: Index = 0, along: Index = 0) -> Scalar:
            return rewrite(scalar, bind_axes(self.space, self.at(row, key, along)))

        def dots(query: Scalar, key: Scalar, size_k: Index) -> Node:
            def factors(at: Shape, along: Index) -> tuple[Scalar, Scalar]:
                return moved(query, at[:-1], at[-1], along), moved(key, at[:-1], at[-1], along)

            return pair_products(builder, (*rows, self.length), dtype, size_k, factors)

        products = list(map(dots, self.queries, self.keys, self.head_dims))

        def of_pair(scalar: Scalar, at: Shape, *modified: Node) -> Scalar:
            nodes = dict(enumerate(products)) | dict(enumerate(modified, MODIFIED))
            return with_scores(moved(scalar, at[:-1], at[-1]), {n: load(node, at) for n, node in nodes.items()})

        def score(at: Shape) -> Scalar:
            seen = (moved(self.start, at[:-1]) <= position(at[-1])) & (position(at[-1]) < moved(self.stop, at[:-1]))
            value = of_pair(self.masked_score, at)
            return value if self.sees_all else select(seen, value, lowest)

        def weighted(modified: Node) -> Node:
            weights = builder.map(modified.shape, lambda at: of_pair(self.weight, at, modified))

            def factors(at: Shape, key: Index) -> tuple[Scalar, Scalar]:
                return load(weights, (*at[:-1], key)), moved(self.value, at[:-1], key, at[-1])

            return pair_products(builder, (*rows, self.width), dtype, self.length, factors)

        scores = builder.map((*rows, self.length), score)
        if not self.softmax:
            return weighted(scores)
        top = builder.reduce("max", rows, [self.length], lambda row, key: load(scores, row + key))
        shift = builder.map(rows, lambda row: select(load(top, row).eq(lowest), 0, load(top, row)))
        powers = builder.map(scores.shape, lambda at: apply("exp", load(scores, at) - load(shift, at[:-1])))
        total = builder.reduce("add", rows, [self.length], lambda row, key: load(powers, row + key))
        if self.result != "values":
            return builder.map(self.shape, lambda at: load(top if self.result == "max" else total, at[:-1]))
        sums = weighted(powers)

        def result(at: Shape) -> Scalar:
            divisor = load(total, at[:-1])
            return select(divisor.eq(0), self.empty, load(sums, at) / divisor)

        return builder.map(self.shape, result)


@dataclass(frozen=True, eq=False, repr=False)
class AttentionCandidates(Map):
    """An attention that was lowered both ways, until the tuner keeps one. `body` loads the `default`."""

    library: Node
    generated: Node
    default: str  # the name of one of those two fields
    label: str  # equal for those that can share a choice

    @property
    def is_view(self) -> bool:
        return False

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        return self.library, self.generated


def mentions(axis: Index, *scalars: Scalar) -> bool:
    return isinstance(axis, Var) and any(rewrite(scalar, {axis: 0}) != scalar for scalar in scalars)


def with_scores(scalar: Scalar, scores: Mapping[int, Scalar]) -> Scalar:
    return rewrite(scalar, rule=lambda part: scores.get(part.number, part) if isinstance(part, Score) else part)


def has_scores(scalar: Scalar) -> bool:
    return any(isinstance(part, Score) for part in walk(scalar))


def scale_of(score: Scalar) -> float | None:
    """If the score is Score 0 times a positive constant, that constant."""
    match score:
        case Score(0):
            return 1.0
        case Apply("mul", (inner, Const(factor))) if 0 < factor < math.inf and (scale := scale_of(inner)):
            return scale * factor
    return None


def pair_products(
    builder: Builder,
    shape: Shape,
    dtype: DType,
    size_k: Index,
    factors: Callable[[Shape, Index], tuple[Scalar, Scalar]],
) -> Node:
    *at, along = axes((*shape, size_k))
    left, right = factors(tuple(at), along)
    if 1 in (size_k, product(shape)) or interval(product(shape) * size_k)[1] <= _TINY:
        return builder.reduce("add", shape, [size_k], lambda *_: left.to(dtype) * right.to(dtype))
    return builder.add(Contract(shape, dtype, builder.device, (size_k,), left, right))
