"""The gradients of attention, as results of one kernel that recomputes the scores: the flash backward."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from castiron.ir.attention import MODIFIED, Attention, Scored, pair_products, with_scores
from castiron.ir.builder import Builder, bind_axes, load
from castiron.ir.formulas import TRUE
from castiron.ir.graph import Node, fields_of
from castiron.ir.index import Index
from castiron.ir.layout import Shape, axes, dense_strides, stride_order
from castiron.ir.scalar import Scalar, position, rewrite, select

Of = Literal["query", "key", "value", "bias"]
GROUP, QUERY, KEY = 2, 3, 4  # among the pairs' axes


@dataclass(frozen=True, eq=False, repr=False)
class AttentionGradient(Scored):
    """Pairs are at [batch, head, member of the head's group, query, key]. The kernel's rows are the keys.

    The space is the shape, which no scalar mentions, then the pairs, an axis along a key and one along a value.
    Score 0 is `query` times `key`, and Score 1 is `grad` times `value`. `term` is zero where the score is -inf.

    | `of`  | Shape                                  | Sum of       |
    | query | [batch, head, member, query, channel]  | term * key   |
    | key   | [batch, head, 1, key, channel]         | term * query |
    | value | [batch, head, 1, key, channel]         | term * grad  |
    | bias  | the pairs, with 1 for those summed     | term         |
    """

    pairs: Shape
    head_dim: Index
    width: Index
    query: Scalar
    key: Scalar
    grad: Scalar
    value: Scalar
    of: Of
    term: Scalar

    @property
    def steps(self) -> Index:
        return self.pairs[QUERY]

    @property
    def channels(self) -> Shape:
        return self.head_dim, self.width

    @property
    def step_axis(self) -> Index:
        return self.pair_axes[QUERY]

    @property
    def space(self) -> Shape:
        return (*self.shape, *self.pairs, self.head_dim, self.width)

    @property
    def pair_axes(self) -> Shape:
        return axes(self.space)[len(self.shape) : -2]

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return *super().scalars, self.term, self.query, self.key, self.grad, self.value

    @cached_property
    def computation(self) -> object:
        return tuple((fields_of(self) | dict.fromkeys(("shape", "of", "term"))).values())

    @property
    def is_accumulated(self) -> bool:
        return self.of in ("query", "bias")

    def _moved(self, scalar: Scalar, pair: Shape, along_key: Index = 0, along_value: Index = 0) -> Scalar:
        return rewrite(scalar, bind_axes(self.space, (*[0] * len(self.shape), *pair, along_key, along_value)))

    def decompose(self, builder: Builder, strides: Shape | None = None) -> Node:
        """Alone, each gradient but a bias's is an Attention. The mask goes back into its score."""
        builder.device = self.device
        if self.of == "bias":
            return self._bias(builder)
        own, other = (QUERY, KEY) if self.of == "query" else (KEY, QUERY)
        factors = [(self.query, self.key), (self.grad, self.value)][: 1 + (self.of != "value")]
        shape, head_dims = (*self.pairs[:QUERY], *self.shape[QUERY:]), (self.head_dim, self.width)[: len(factors)]
        *heads, row, _, step, channel = axes((*shape, self.pairs[other], shape[-1]))
        along = axes((*shape, self.pairs[other], shape[-1], *head_dims))[-len(factors) :]
        pair = (*heads, *((row, step) if own == QUERY else (step, row)))
        sides = [tuple(self._moved(x[side], pair, *along) for x in factors) for side in (own == KEY, own == QUERY)]
        value = self._moved({"query": self.key, "key": self.query, "value": self.grad}[self.of], pair, channel, channel)
        each = Attention(
            *(shape, self.dtype, self.device, self.pairs[other], shape[-1], head_dims, sides[0], sides[1], value),
            weight=self._moved(self.term, pair),
            score=self._moved(self._whole_score, pair),
            start=position(0),
            stop=position(self.pairs[other]),
            softmax=False,
            transposed=own == KEY,
        )
        each = builder.add(each)
        builder.layouts[each] = dense_strides(shape, stride_order(strides) if strides else None)
        if shape == self.shape:
            return each
        return builder.reduce("add", self.shape, [shape[GROUP]], lambda at, n: load(each, (*at[:2], *n, *at[QUERY:])))

    @property
    def _whole_score(self) -> Scalar:
        query = position(self.pair_axes[QUERY])
        seen = TRUE if self.sees_all else (self.start <= query) & (query < self.stop)
        return select(seen, self.masked_score, self.dtype.lowest)

    def _bias(self, builder: Builder) -> Node:
        def product(left: Scalar, right: Scalar, size: Index) -> Node:
            def factors(at: Shape, k: Index) -> tuple[Scalar, Scalar]:
                return self._moved(left, at, k, k), self._moved(right, at, k, k)

            return pair_products(builder, self.pairs, self.dtype, size, factors)

        products = product(self.query, self.key, self.head_dim), product(self.grad, self.value, self.width)
        term = with_scores(self.term, {MODIFIED: self._whole_score})
        summed = [dim for dim, size in enumerate(self.shape) if size != self.pairs[dim]]

        def element(at: Shape, others: Shape) -> Scalar:
            pair = tuple((dict(enumerate(at)) | dict(zip(summed, others, strict=True))).values())
            return with_scores(self._moved(term, pair), {n: load(x, pair) for n, x in enumerate(products)})

        return builder.reduce("add", self.shape, [self.pairs[dim] for dim in summed], element)
