"""Rewrites random operators as pure functions of a seed, so that they fuse and give the same values when recomputed.

A graph draws one seed from PyTorch's generator on each call, and each operator has a stream of its own from that seed.
Operators that aren't rewritten, or that name a generator, stay with PyTorch.
"""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat.joint import same_layout, traced_in_backward
from castiron.compat.operators import is_random, schema_argument
from castiron.compat.symbolic import typical
from castiron.frontend.attention_operators import ATTENTION
from castiron.frontend.lowerings.random import SEED, WORDS
from castiron.frontend.rewriting import insert_before, replace
from castiron.frontend.values import flatten
from castiron.ir.layout import stride_order

aten = torch.ops.aten
_DIGITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


def _drops_attention(node: Node) -> bool:
    source = next(iter(node.all_input_nodes), None)
    while source is not None and source.target is aten._to_copy.default:
        source = source.all_input_nodes[0]
    if source is not None and source.target in (aten._softmax.default, aten._safe_softmax.default):
        return bool(source.meta["val"].ndim > 2)
    return any(user.target is ATTENTION and user.args[4] is node for user in node.users)


class _Draw:
    """Builds the replacement of one operator."""

    def __init__(self, node: Node, stream: Callable[[], tuple[Node, int]]) -> None:
        self.node, self._stream = node, stream
        self.add = partial(insert_before, node)
        self.like = node.meta["val"][0] if isinstance(node.meta["val"], tuple) else node.meta["val"]
        self.dtype = self.like.dtype
        self.wide = torch.float64 if self.dtype is torch.float64 else torch.float32

    def __getitem__(self, name: str) -> Any:
        return schema_argument(self.node, name)

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if x.meta["val"].dtype == dtype else self.add(aten._to_copy.default, x, dtype=dtype)

    def affine(self, x: Node, scale: Any, shift: Any) -> Node:
        x = x if scale == 1 else self.add(aten.mul.Tensor, x, scale)
        return x if shift == 0 else self.add(aten.add.Tensor, x, shift)

    def require(self, condition: Node, message: str) -> None:
        self.add(aten._assert_async.msg, self.add(aten.all.default, condition), message)

    def words(self, count: int, constant_along: int | None = None) -> list[Node]:
        """One or two tensors of random int32, counted in the order of the result's memory."""
        size = self["size"] if self["n"] is None else [self["n"]]
        if size is None:
            source = next(x for x in self.node.all_input_nodes if str(x.meta["val"].shape) == str(self.like.shape))
            size = [
                n if isinstance(n, int) else self.add(aten.sym_size.int, source, d)
                for d, n in enumerate(self.like.shape)
            ]
        size = [1 if dim == constant_along else n for dim, n in enumerate(size)]
        order = stride_order([typical(stride) for stride in self.like.stride()])
        pair = self.add(WORDS, *self._stream(), [size[dim] for dim in order])
        words = [self.add(operator.getitem, pair, n) for n in range(count)]
        back = [order.index(dim) for dim in range(len(order))]
        return words if back == sorted(back) else [self.add(aten.permute.default, word, back) for word in words]

    def bits(self, word: Node, count: int) -> Node:
        return self.add(aten.bitwise_and.Scalar, word, (1 << count) - 1)

    def natural(self, digits: int) -> Node:
        """Uniform below 2**digits, for up to 63."""
        if digits < 32:
            return self.bits(self.words(1)[0], digits)
        high, low = (self.cast(word, torch.int64) for word in self.words(2))
        return self.add(aten.add.Tensor, self.bits(low, 32), self.bits(high, digits - 32), alpha=1 << 32)

    def uniform(self, digits: int | None = None, shift: float = 0) -> Node:
        """In [0, 1), with no more digits than the result holds, so that rounding never gives 1."""
        digits = digits or _DIGITS[self.dtype]
        return self.affine(self.cast(self.natural(digits), self.wide), 2.0**-digits, shift * 2.0**-digits)

    def open_uniform(self) -> Node:
        """In (0, 1), with all the digits of the arithmetic."""
        return self.uniform(_DIGITS[self.wide] - 1, 0.5)

    def normal(self) -> Node:
        if self.wide is torch.float64:
            radial, turn = self.open_uniform(), self.open_uniform()
        else:
            a, b = (self.cast(self.bits(word, 31), self.wide) for word in self.words(2))
            radial, turn = self.affine(a, 2.0**-31, 2.0**-32), self.affine(b, 2.0**-31, 0)
        radius = self.add(aten.sqrt.default, self.affine(self.add(aten.log.default, radial), -2, 0))
        return self.add(aten.mul.Tensor, radius, self.add(aten.cos.default, self.affine(turn, 2 * math.pi, 0)))

    def pairwise_word(self) -> Node:
        """Tabulation hashing: a word for the row and one for the column, mixed as MurmurHash3 ends.

        Attention's kernels draw one for each score, where Philox would take longer than all the rest.
        """
        word = self.add(aten.bitwise_xor.Tensor, *(self.words(1, self.like.ndim - n)[0] for n in (1, 2)))
        word = self.add(aten.mul.Tensor, word, 0x85EBCA6B - 2**32)
        upper = self.bits(self.add(aten.bitwise_right_shift.Tensor_Scalar, word, 15), 17)
        return self.add(aten.mul.Tensor, self.add(aten.bitwise_xor.Tensor, word, upper), 0xC2B2AE35 - 2**32)

    def chance(self, p: float) -> Node:
        """True with probability p."""
        limit = round(p * 2**32) - 2**31
        word = self.pairwise_word() if _drops_attention(self.node) else self.words(1)[0]
        return self.add(aten.lt.Scalar, word, limit) if p < 0.5 else self.add(aten.le.Scalar, word, limit - 1)


# Each rule returns None for arguments that PyTorch should handle or reject.


def _uniform(draw: _Draw) -> Node | None:
    low, high = draw["from"], draw["to"]
    if low is None or (low, high) == (0, 1):
        return draw.uniform()
    if not low < high or high - low > torch.finfo(draw.dtype).max:
        return None
    x = draw.cast(draw.affine(draw.uniform(_DIGITS[draw.wide]), high - low, low), draw.dtype)
    return draw.add(aten.masked_fill.Scalar, x, draw.add(aten.ge.Scalar, x, high), low)  # rounding may reach `high`


def _normal(draw: _Draw) -> Node | None:
    mean, std = (default if draw[name] is None else draw[name] for name, default in (("mean", 0), ("std", 1)))
    logarithmic = "log_normal" in str(draw.node.target)
    tensors = [x.meta["val"] for x in (mean, std) if isinstance(x, Node)]
    if tensors and not any(str(x.shape) == str(draw.like.shape) for x in tensors):
        return None
    if not all(x.is_floating_point() for x in tensors):
        return None
    if isinstance(std, Node):
        draw.require(draw.add(aten.ge.Scalar, std, 0), "normal expects all elements of std >= 0.0")
    elif not (std > 0 if logarithmic else std >= 0):
        return None
    x = draw.affine(draw.normal(), std, mean)
    return draw.add(aten.exp.default, x) if logarithmic else x


def _bernoulli(draw: _Draw) -> Node | None:
    p = draw["self"] if draw["p"] is None else draw["p"]
    if not isinstance(p, Node):
        return draw.chance(p) if 0 <= p <= 1 else None
    if not p.meta["val"].is_floating_point() or p.meta["val"].device != draw.like.device:
        return None
    valid = draw.add(aten.logical_and.default, draw.add(aten.ge.Scalar, p, 0), draw.add(aten.le.Scalar, p, 1))
    draw.require(valid, "bernoulli expects all probabilities to lie between 0 and 1")
    return draw.add(aten.lt.Tensor, draw.uniform(24), draw.cast(p, draw.wide))


def _exponential(draw: _Draw) -> Node | None:
    rate = draw["lambd"]
    return draw.affine(draw.add(aten.log.default, draw.open_uniform()), -1 / rate, 0) if rate > 0 else None


def _cauchy(draw: _Draw) -> Node | None:
    if not draw["sigma"] > 0:
        return None
    angle = draw.affine(draw.affine(draw.open_uniform(), 1, -0.5), math.pi, 0)
    return draw.affine(draw.add(aten.tan.default, angle), draw["sigma"], draw["median"])


def _geometric(draw: _Draw) -> Node | None:
    if not 0 < draw["p"] < 1:
        return None
    trials = draw.affine(draw.add(aten.log.default, draw.open_uniform()), 1 / math.log1p(-draw["p"]), 0)
    return draw.add(aten.ceil.default, trials)


def _integer(draw: _Draw) -> Node | None:
    low, high = draw["low"] or 0, draw["high"]
    if not isinstance(low, int) or not isinstance(high, int) or draw.dtype is torch.bool:
        return None
    most = 2 ** _DIGITS[draw.dtype] if draw.dtype.is_floating_point else torch.iinfo(draw.dtype).max
    least = -most if draw.dtype.is_floating_point else torch.iinfo(draw.dtype).min
    if not least <= low < high <= most + 1 or high - low > 2**40:  # beyond that, a remainder is no longer even
        return None
    return draw.affine(draw.add(aten.remainder.Scalar, draw.natural(63), high - low), 1, low)


def _permutation(draw: _Draw) -> Node | None:
    if draw.dtype is not torch.int64:
        return None
    return draw.add(operator.getitem, draw.add(aten.sort.default, draw.natural(63)), 1)


def _dropout(draw: _Draw) -> tuple[Node, Node] | None:
    p = draw["p"]
    if draw["train"] is False or not 0 <= p <= 1:
        return None
    kept = draw.chance(1 - p)
    return draw.affine(draw.add(aten.mul.Tensor, draw["input"], kept), 1 / (1 - p) if p < 1 else 0.0, 0), kept


_RULES: dict[str, Callable[[_Draw], Any]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_functional", "log_normal"), _normal),
    **dict.fromkeys(("randint", "randint_like"), _integer),
    "bernoulli": _bernoulli,
    "exponential": _exponential,
    "cauchy": _cauchy,
    "geometric": _geometric,
    "randperm": _permutation,
    "native_dropout": _dropout,
}
_ANY_DTYPE = (_integer, _bernoulli, _geometric, _permutation)
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _rewrite(draw: _Draw, rule: Callable[[_Draw], Any]) -> None:
    node = draw.node
    numbers = (source.meta.get("val") for source in node.all_input_nodes)
    if draw["generator"] is not None or any(not isinstance(x, torch.Tensor | torch.SymInt) for x in numbers):
        return
    if draw.dtype not in _DIGITS and not (rule in _ANY_DTYPE and draw.dtype in _WHOLE):
        return
    if draw.like.device.type not in ("cpu", "cuda") or draw["pin_memory"] or (new := rule(draw)) is None:
        return
    if isinstance(new, tuple):
        pairs = [(user, part) for user in node.users for n, part in enumerate(new) if user.args[1] == n]
    else:
        pairs = [(node, draw.cast(new, draw.dtype))]
    if all(same_layout(old.meta["val"], part.meta["val"]) for old, part in pairs):
        for old, part in pairs:
            replace(old, part)
        if isinstance(new, tuple):
            node.graph.erase_node(node)


def functionalize_random(gm: GraphModule) -> None:
    """Rewrite an inference or a joint graph in place. Its fake mode must be active."""
    seeds: dict[object, Node] = {}
    streams = itertools.count()

    def stream(node: Node, device: torch.device) -> tuple[Node, int]:
        key = device, traced_in_backward(node)
        if key not in seeds:
            seeds[key] = insert_before(node, SEED, device)
        return seeds[key], next(streams)

    for node in list(gm.graph.nodes):
        if is_random(node.target) and (rule := _RULES.get(node.target.overloadpacket.__name__)):
            device = next(flatten(node.meta["val"])).device
            _rewrite(_Draw(node, partial(stream, node, device)), rule)
