"""Gives each attention its mask as a formula, with the ranges or the tiles of it that its kernel can skip.

What comes from data is summarised by small nodes, which all the layers that have the same mask share.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from castiron.ir.attention import MODIFIED, Attention, Score, Scored, mentions, scale_of
from castiron.ir.attention_gradient import KEY, QUERY, AttentionGradient
from castiron.ir.attention_mask import Mask, as_formula, is_square, key_range, mask_of
from castiron.ir.builder import Builder, load, transform
from castiron.ir.dtype import DType
from castiron.ir.formulas import TRUE, assuming, conjuncts
from castiron.ir.graph import Computed, Graph, Node, Sort
from castiron.ir.index import Atom, Index, Var, calls, ceildiv, estimate, leaves
from castiron.ir.layout import Shape, axes, dense_strides
from castiron.ir.scalar import Apply, Load, Scalar, apply, guard, holds, position, rewrite, select, walk
from castiron.ir.target import Target
from castiron.kernels.attention.tiles import mask_tile

_SHORT = 128  # steps; with so few, finding the masked ones costs more than skipping them saves
_LOG2_E = math.log2(math.e)


def mask_attention(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    def rule(builder: Builder, node: Node) -> Node | None:
        if not isinstance(node, Attention | AttentionGradient):
            return None
        return builder.add(_Masking(builder, node, targets[node.device]).masked())

    return transform(graph, rule) if any(isinstance(node, Scored) for node in graph.nodes) else graph


def _period(axis: Index, scalar: Scalar) -> Index:
    """For how many steps along an axis the scalar stays the same, as for the heads in a batch of matrices."""
    if not isinstance(axis, Var) or not mentions(axis, scalar):
        return getattr(axis, "extent", 1)
    loads = (part for part in walk(scalar) if isinstance(part, Load))
    for call in (call for part in loads for index in part.indices for call in calls(index)):
        if call.op == "//" and call.a == axis and rewrite(scalar, {axis: axis // call.b * call.b}) == scalar:
            return call.b
    return 1


class _Masking:
    """The kernel's `row` is one of `query` and `key`, and its `step` the other."""

    def __init__(self, builder: Builder, node: Attention | AttentionGradient, target: Target) -> None:
        self.builder, self.node, self.target, self.step = builder, node, target, node.step_axis
        self.batch: list[Index]
        if isinstance(node, Attention):
            *self.batch, self.row = (0, *axes(node.shape)[:-1])
            is_transposed = node.transposed
        else:
            self.batch, self.row, is_transposed = list(node.pair_axes[:QUERY]), node.pair_axes[KEY], True
        self.query, self.key = (self.step, self.row) if is_transposed else (self.row, self.step)

    def masked(self) -> Node:
        node, name = self.node, "weight" if isinstance(self.node, Attention) else "term"
        score, weight = (self._formula(scalar) for scalar in (node.score, getattr(node, name)))
        mask = mask_of(score, self.key, getattr(self.key, "extent", 1), self._is_shared_by_heads)
        for condition in conjuncts(mask.visible) if mask.is_hard else ():  # it is zero elsewhere anyway
            weight = assuming(weight, condition, True)
        weight = assuming(weight, mask.visible, True) if mask.is_hard and mask.visible != TRUE else weight
        if mask.is_hard and self._is_in_half():
            mask, weight = _in_base_two(mask, weight)
        return replace(self._skipping(mask), **{name: weight})  # type: ignore[arg-type]

    def _is_in_half(self) -> bool:
        return self.node.value.dtype.size == 2 and not getattr(self.node, "softmax", False)

    def _formula(self, scalar: Scalar) -> Scalar:
        return rewrite(as_formula(scalar, self.query, self.key), rule=self._compact)

    def _compact(self, part: Scalar) -> Scalar:
        """A bias that stays in memory is read many times, so it is stored rounded, and with its keys innermost."""
        match part:
            case Load(Computed() as source) if self._is_bias(part):
                order = sorted(range(len(source.shape)), key=lambda dim: self._rank(part.indices[dim]))
                self.builder.layouts[source] = dense_strides(source.shape, order)
            case Apply("cast", (Load(Computed() as source) as read,)) if self._is_bias(read):
                if part.dtype.is_float and part.dtype.size < read.dtype.size:
                    rounded = self.builder.map(source.shape, lambda at: load(source, at).to(part.dtype))
                    return self._compact(Load(rounded, read.position))
        return part

    def _is_bias(self, read: Load) -> bool:
        return read.dtype.is_float and not read.children and is_square(read, self.query, self.key) and self.query != 0

    def _rank(self, index: Index) -> int:
        return 2 if self.key in leaves(index) else int(self.query in leaves(index))

    def _is_shared_by_heads(self, scalar: Scalar) -> bool:
        heads = [axis for axis in self.batch if axis != 0][-1:]
        return all(_period(axis, scalar) != 1 for axis in heads)

    def _skipping(self, mask: Mask) -> Scored:
        node = self.node
        start, stop, rest = (
            key_range(mask.visible, self.step, node.steps) if mask.is_hard else (0, node.steps, mask.visible)
        )
        ranged = replace(node, score=select(rest, mask.plain, mask.hidden), start=position(start), stop=position(stop))
        if rest == TRUE or estimate(node.steps) <= _SHORT:
            return ranged
        is_tiled = not isinstance(node, Attention) or node.row_axes == (len(node.shape) - 2,)
        if is_tiled and (tile := mask_tile(node, self.target)):
            tiles = self._tiles(mask.visible, self._needed(mask), *tile)
            return replace(node, score=mask.plain, visible=mask.visible, hidden=mask.hidden, tile=tile, tiles=tiles)
        if not self._is_shared_by_heads(mask.anchor) or not mentions(self.step, rest):
            return ranged
        needed, step = rest if mask.is_hard else self._needed(mask), position(self.step)
        first = self._reduce("min", select(needed, step, position(node.steps)), self.step)
        last = self._reduce("max", select(needed, step + 1, 0), self.step)
        return replace(ranged, start=apply("max", ranged.start, first), stop=apply("min", ranged.stop, last))

    def _needed(self, mask: Mask) -> Scalar:
        return mask.live if mask.is_hard else mask.live | ~(self._reduce("max", mask.anchor, self.key) | mask.dead)

    def _outer(
        self, scalar: Scalar, among: Sequence[Index]
    ) -> tuple[Shape, Shape, Callable[[Shape], dict[Atom, Index]]]:
        """For a summary of the scalar: its shape along these axes, our position in it, and the way back."""
        periods = {axis: _period(axis, scalar) for axis in among if isinstance(axis, Var) and mentions(axis, scalar)}
        shape = tuple(ceildiv(axis.extent, period) for axis, period in periods.items())

        def back(at: Shape) -> dict[Atom, Index]:
            return {axis: index * period for (axis, period), index in zip(periods.items(), at, strict=False)}

        return shape, tuple(axis // period for axis, period in periods.items()), back

    def _reduce(self, op: str, scalar: Scalar, along: Index) -> Scalar:
        shape, here, back = self._outer(scalar, [x for x in (*self.batch, self.row, self.step) if x != along])
        extents = [along.extent] if isinstance(along, Var) else []
        moved = functools.partial(zip, [along] * len(extents), strict=True)
        return load(
            self.builder.reduce(op, shape, extents, lambda at, k: rewrite(scalar, back(at) | dict(moved(k)))), here
        )

    def _tiles(self, visible: Scalar, needed: Scalar, height: int, width: int) -> tuple[Scalar, ...]:
        builder, sides = self.builder, ((self.row, height), (self.step, width))
        outer, here, back = self._outer(visible & needed, self.batch)
        sizes = [getattr(axis, "extent", 1) for axis, _ in sides]
        shape = (*outer, ceildiv(sizes[0], height), ceildiv(sizes[1], width))

        def over_tiles(op: str, condition: Scalar) -> Node:
            extents = [size if mentions(axis, condition) else 1 for axis, size in sides]

            def element(at: Shape, within: Shape) -> Scalar:
                places = [tile * size + k for (_, size), tile, k in zip(sides, at[-2:], within, strict=True)]
                moved = back(at) | {
                    axis: x for (axis, _), x in zip(sides, places, strict=True) if isinstance(axis, Var)
                }
                inside = holds(*(size - 1 - place for size, place in zip(sizes, places, strict=True)))
                return guard(inside, rewrite(condition, moved), op == "min")

            return builder.reduce(op, shape, extents, element)

        all_visible, any_needed = over_tiles("min", visible), over_tiles("max", needed)

        def kind(at: Shape) -> Scalar:
            """0 if it needs no mask, which one that hangs over the last step does, and 2 if it is skipped."""
            is_clear = load(all_visible, at) & holds(sizes[1] - (at[-1] + 1) * width)
            return (~is_clear).to(DType.I32) + (~load(any_needed, at) & ~is_clear).to(DType.I32)

        kinds = builder.map(shape, kind)
        order = builder.add(Sort(shape, DType.I64, builder.device, load(kinds, axes(shape)), False, True))
        counts = [
            builder.reduce("add", shape[:-1], shape[-1:], lambda at, k: (load(kinds, at + k) <= most).to(DType.I32))  # noqa: B023
            for most in (0, 1)
        ]
        at = (*here, self.row // height)
        return *(load(count, at) for count in counts), load(order, (*at, self.step // width))


def _in_base_two(mask: Mask, weight: Scalar) -> tuple[Mask, Scalar]:
    """Folds the score's scale into its exponential, which then takes one multiply-add, as in a flash backward."""
    scale, modified, raw = scale_of(mask.plain), Score(MODIFIED, mask.plain.dtype), Score(0, mask.plain.dtype)

    def rule(part: Scalar) -> Scalar:
        match part:
            case Apply("exp", (Apply("sub", (score, shift)),)) if score == modified and scale:
                return apply("exp2", apply("fma", score, scale * _LOG2_E, shift * -_LOG2_E))
        return part

    uses = sum(modified in part.children for part in walk(weight))
    new = rewrite(weight, rule=rule)
    return (replace(mask, plain=raw), new) if uses == 1 and new != weight else (mask, weight)
