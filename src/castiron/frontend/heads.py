"""One attention over heads, and the nodes that compute it and its gradients. Its operators lower through this."""

from collections.abc import Callable
from dataclasses import dataclass

from castiron.frontend.context import Context
from castiron.frontend.values import At, Value
from castiron.ir.attention import MODIFIED, Attention, Score
from castiron.ir.attention_gradient import AttentionGradient, Of
from castiron.ir.dtype import DType
from castiron.ir.index import Index, estimate
from castiron.ir.layout import Shape, axes, dense_strides, stride_order
from castiron.ir.scalar import Scalar, apply, position

Pairwise = Callable[[Scalar, At], Scalar]
_KEYS_PER_BLOCK, _BLOCKS_PER_SM = 64, 4  # enough thread blocks in a flash backward to even out their lengths


@dataclass(frozen=True)
class Heads:
    """Tensors are [batch, head, position, channel], and pairs are at [batch, head, query, key]."""

    ctx: Context
    query: Value
    key: Value
    value: Value
    score: Pairwise  # from a query times a key
    dropout: Pairwise = lambda weight, at: weight  # it only scales each weight

    @property
    def pairs(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2])

    @property
    def group(self) -> Index:
        """How many query heads share one key head (grouped-query attention)."""
        return self.query.shape[1] // self.key.shape[1]

    @property
    def dtype(self) -> DType:
        return self.query.dtype.widened

    def _by_heads(self, node: Attention | AttentionGradient, members: Index) -> Value:
        """From [batch, group, member of the group, position, channel], laid out like the operator's first result."""
        node, shape, strides = self.ctx.builder.add(node), node.shape, self.ctx.out.strides
        heads_inside = len(strides) != 4 or stride_order(strides)[-2] == 1
        is_bias = isinstance(node, AttentionGradient) and node.of == "bias"
        self.ctx.builder.layouts[node] = dense_strides(shape, (0, 3, 1, 2, 4) if heads_inside and not is_bias else None)
        result = (shape[0], shape[1] * members, *shape[3:])
        return self.ctx.map(result, lambda at: Value(node)[at[0], at[1] // members, at[1] % members, *at[2:]])

    def forward(self, empty: float = 0.0) -> tuple[Value, ...]:
        """The weighted values, then each row's largest score and its sum of exp(score - largest), as one channel."""
        length, width, head_dim = self.pairs[3], self.value.shape[3], self.query.shape[3]
        shape = (self.pairs[0], self.key.shape[1], self.group, self.pairs[2], width)
        batch, head, member, query, _, key, channel, along = axes((*shape, length, width, head_dim))
        at = (batch, head * self.group + member, query, key)
        node = Attention(
            *(shape, self.dtype, self.ctx.device, length, width, (head_dim,)),
            (self.query.at((*at[:3], along)),),
            (self.key.at((batch, head, key, along)),),
            self.value.at((batch, head, key, channel)),
            self.dropout(Score(MODIFIED, self.dtype), at),
            score=self.score(Score(0, self.dtype), at),
            start=position(0),
            stop=position(length),
            empty=empty,
        )
        return tuple(self._by_heads(each, self.group) for each in (node, *node.statistics))

    @property
    def _members(self) -> Index:
        """The query heads that a thread block of the backward takes in turn. With too few blocks, each has its own."""
        blocks = estimate(self.pairs[0] * self.key.shape[1] * self.pairs[3]) / _KEYS_PER_BLOCK
        return self.group if blocks >= _BLOCKS_PER_SM * self.ctx.target.processors else 1

    def gradient(self, of: Of, grad: Value, term: Callable[[At], Scalar]) -> Value:
        """See AttentionGradient. That of the bias has the pairs' shape."""
        (batch, heads, queries, keys), members = self.pairs, self._members
        pairs, channels = (batch, heads // members, members, queries, keys), (self.key.shape[3], self.value.shape[3])
        like = {"query": self.query, "key": self.key, "value": self.value}.get(of)
        shape = pairs if like is None else (*pairs[:2], members if of == "query" else 1, *like.shape[2:])
        b, group, member, query, key, along, channel = axes((*shape, *pairs, *channels))[len(shape) :]
        at, shared = (b, group * members + member, query, key), group // (self.group // members)
        node = AttentionGradient(
            *(shape, self.dtype, self.ctx.device, pairs, *channels),
            *(self.query.at((*at[:3], along)), self.key.at((b, shared, key, along))),
            *(grad.at((*at[:3], channel)), self.value.at((b, shared, key, channel))),
            of,
            term(at),
            score=self.score(Score(0, self.dtype), at),
            start=position(0),
            stop=position(queries),
        )
        each = self._by_heads(node, shape[2])
        if like is None or each.shape == like.shape:
            return each
        copies = (each.shape[0] - like.shape[0] + 1, each.shape[1] // like.shape[1])  # its batch is the queries', or 1

        def element(at: At, copy: At) -> Scalar:
            return each[at[0] + copy[0], at[1] * copies[1] + copy[1], *at[2:]]

        return Value(self.ctx.builder.reduce("add", like.shape, copies, element))

    def backward(
        self,
        grad: Value,
        out: Value,
        exponent: Pairwise,
        chain: Pairwise = lambda slope, at: slope,
        logarithm_grad: Callable[[At], Scalar] | None = None,
    ) -> tuple[Value, ...]:
        """The gradients of query, key, value and the scores.

        `exponent` takes a score to the logarithm of its weight, and `chain` a score's gradient to that of its product.
        """
        level = self.ctx.reduce("add", out.shape, [3], lambda at: grad.wide(at) * out.wide(at), keep=False)

        def weight(at: At) -> Scalar:
            return apply("exp", exponent(Score(MODIFIED, self.dtype), at))

        def slope(at: At) -> Scalar:
            mean = level[at[:3]] if logarithm_grad is None else level[at[:3]] - logarithm_grad(at[:3])
            return weight(at) * (self.dropout(Score(1, self.dtype), at) - mean)

        values = self.gradient("value", grad, lambda at: self.dropout(weight(at), at))
        keys = self.gradient("key", grad, lambda at: chain(slope(at), at))
        queries = self.gradient("query", grad, lambda at: chain(slope(at), at))
        return queries, keys, values, self.gradient("bias", grad, slope)
