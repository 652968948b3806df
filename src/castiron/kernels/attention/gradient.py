"""The tile program of the flash backward. A task keeps a tile of keys and values, and meets their queries in blocks.

Scores are transposed, so that the weights are the left operands of the keys' and values' matmuls as they stand. With
the scores' two matmuls and the queries', that makes five. The queries' gradient is added to memory atomically, if it
is among the results.
"""

from castiron.ir.attention import MODIFIED
from castiron.ir.attention_gradient import GROUP, KEY, QUERY, AttentionGradient
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, leaves, product
from castiron.ir.kernel import Register, Value
from castiron.ir.layout import Shape, axes, offset, span
from castiron.ir.scalar import Scalar
from castiron.ir.target import Target
from castiron.kernels.attention.operands import ScoredOperands
from castiron.kernels.attention.staging import AttentionConfig, tail_lane
from castiron.kernels.attention.sweeps import Sweep, Sweeps
from castiron.kernels.attention.tiles import covering, task_order
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.loops import standing_at

_ZEROED = 4096  # elements for a thread block


def _results(emitter: Emitter) -> list[tuple[AttentionGradient, int | None]]:
    pairs = zip(emitter.job.members, emitter.job.stores, strict=True)
    return [(member.node, slot) for member, slot in pairs if isinstance(member.node, AttentionGradient)]


def write_zeros(emitter: Emitter) -> Var:
    """The launch before the backward's, which clears what that adds to."""
    writer, slots = (
        emitter.writer,
        [slot for node, slot in _results(emitter) if node.is_accumulated and slot is not None],
    )
    sizes = [span(emitter.job.slots[slot].shape, emitter.job.slots[slot].strides) for slot in slots]
    task, lane = Var("task", sum(ceildiv(size, _ZEROED) for size in sizes)), writer.lane("lane", _ZEROED)
    first: Index = 0
    for slot, size in zip(slots, sizes, strict=True):
        at, memory = (task - first) * _ZEROED + lane, emitter.argument(slot)
        writer.write(memory, at, writer.constant(0, memory.dtype), writer.mask([task - first, size - 1 - at]))
        first += ceildiv(size, _ZEROED)
    return task


class FlashBackward:
    """`block_n` counts keys, and `block_m` queries, as in the forward."""

    def __init__(self, emitter: Emitter, config: AttentionConfig, target: Target) -> None:
        self.results, self.config, self.emitter, self.writer = _results(emitter), config, emitter, emitter.writer
        node = self.node = self.results[0][0]
        self.operands, self.pair = ScoredOperands(node, emitter), node.pair_axes
        self.key, self.query = self.writer.lane("n", config.block_n), self.writer.lane("m", config.block_m)
        self.tail, self.target = tail_lane(self.writer, self.query, node.steps), target
        self.along = self.writer.lane("d", covering(node.head_dim))
        # Results of one shape share an epilogue, and so a lane.
        self.channel = self.along if node.width == node.head_dim else self.writer.lane("c", covering(node.width))
        self.counter = DType.I64 if emitter.case.wide else DType.I32

    def write(self) -> Var:
        node, writer, operands, config = self.node, self.writer, self.operands, self.config
        count, heads = ceildiv(node.pairs[KEY], config.block_n), product(node.pairs[:GROUP])
        task = Var("task", heads * count)
        head, tile = task_order(node, task, heads, count, self.target)
        first = 0 if count == 1 else writer.bind("tile", count, tile) * config.block_n
        batch = standing_at(Point(), self.pair[:GROUP], head).places
        batch = {axis: operands.named("batch", axis.extent, place) for axis, place in batch.items()}  # type: ignore[attr-defined]
        limits = (node.pairs[KEY] - 1 - first - self.key,) * (node.pairs[KEY] % config.block_n != 0)
        keys, corner = (
            standing_at(Point(batch), [self.pair[KEY]], *at) for at in ((first + self.key, limits), (first,))
        )
        self.keys, self.values = self._load(node.key, node.value, keys)
        self.sums = {
            each: writer.declare(writer.constant(0, node.dtype), (self.key, self._lane(each)))
            for each, _ in self.results
            if not each.is_accumulated
        }
        sums_keys = len(self.sums) < len(self.results)
        for sweep in Sweeps(operands, keys, corner, self.key, config.block_m, sums_keys).all():
            self._sweep(keys, sweep)
        for shape in dict.fromkeys(each.shape for each in self.sums):
            self._finish(keys, [each for each in self.sums if each.shape == shape])
        return task

    def _lane(self, result: AttentionGradient) -> Var:
        return self.channel if result.of == "value" else self.along

    def _load(self, like_key: Scalar, like_value: Scalar, point: Point) -> tuple[Value, Value]:
        load, (*_, along, channel) = self.operands.load, self.operands.axes
        return load(like_key, point, along, self.along), load(like_value, point, channel, self.channel)

    def _sweep(self, keys: Point, sweep: Sweep) -> None:
        node, writer, operands, size, group = (
            self.node,
            self.writer,
            self.operands,
            self.config.block_m,
            self.node.pairs[GROUP],
        )
        self.query = self.tail if sweep.is_tail else self.query  # which comes last
        blocks, zero = ceildiv(node.steps, size), writer.constant(0, node.dtype)
        with writer.loop(
            "step", sweep.first * group, sweep.end * group, blocks * group, sweep.stages(self.config.stages)
        ) as count:
            query = sweep.place(operands.named("count", blocks, count // group)) * size + self.query
            point = standing_at(keys, [self.pair[GROUP]], operands.named("member", group, count % group))
            point = standing_at(
                point, [self.pair[QUERY]], query, () if sweep.stop is None else (node.steps - 1 - query,)
            )
            # The keys' limits must not reach the queries, or a query would take on their lane.
            at = Point(point.places, {var: bounds for var, bounds in point.limits.items() if var == self.pair[QUERY]})
            queries, grads = self._load(node.query, node.grad, at)
            lanes = (self.key, self.query)
            factors = (self.keys, queries, self.along), (self.values, grads, self.channel)
            scores: dict[int, Value] = {n: operands.dot(a, b, zero, (*lanes, k)) for n, (a, b, k) in enumerate(factors)}
            scores[MODIFIED] = operands.value(node.masked_score if sweep.is_masked else node.score, point, scores)
            seen = self._seen(query, sweep)
            for result, slot in sorted(self.results, key=lambda each: each[0].is_accumulated):
                term: Value = writer.spread(
                    operands.unless_hidden(operands.value(result.term, point, scores), seen, 0), *lanes
                )
                if result.of == "bias":
                    self._add_bias(result, slot, term, point)
                    continue
                other = {"query": self.keys, "key": queries, "value": grads}[result.of]
                term = writer.cast(term, other.dtype) if other.dtype in (DType.F16, DType.BF16) else term
                if result.of == "query":
                    self._add_queries(
                        result, slot, operands.dot(term, other, zero, (self.query, self.along, self.key)), at
                    )
                else:
                    sums = self.sums[result]
                    writer.assign(sums, operands.dot(term, other, sums, (self.key, self._lane(result), self.query)))

    def _seen(self, query: Index, sweep: Sweep) -> Value | None:
        if sweep.stop is None:
            return None
        writer, number = self.writer, self.writer.number(query, self.counter)
        seen = writer.compute("lt", number, writer.cast(sweep.stop, self.counter))
        if sweep.start is None:
            return seen
        return writer.compute("and", seen, writer.compute("le", writer.cast(sweep.start, self.counter), number))

    def _add(self, slot: int | None, position: Shape, value: Value, point: Point) -> None:
        assert slot is not None
        at = offset(position, self.emitter.job.slots[slot].strides)
        mask = self.emitter.mask(point, {leaf for index in position for leaf in leaves(index)})
        self.writer.write(self.emitter.argument(slot), point.place(at), value, mask, op="add", atomic=True)

    def _add_queries(self, result: AttentionGradient, slot: int | None, share: Register, point: Point) -> None:
        along = self.operands.axes[-2]
        point = standing_at(point, [along], self.along, (result.head_dim - 1 - self.along,))
        self._add(slot, (*self.pair[:KEY], along), self._first(share, along, self.along), point)

    def _add_bias(self, result: AttentionGradient, slot: int | None, term: Value, point: Point) -> None:
        for dim, lane in ((KEY, self.key), (QUERY, self.query)):
            term = self.writer.fold("add", term, lane) if result.shape[dim] == 1 else term
        self._add(
            slot, tuple(0 if size == 1 else x for size, x in zip(result.shape, self.pair, strict=True)), term, point
        )

    def _first(self, value: Value, axis: Index, lane: Var) -> Value:
        """An axis of one channel has no variable, so its lane is folded away."""
        return value if isinstance(axis, Var) else self.writer.fold("add", self.writer.where([-lane], value), lane)

    def _finish(self, keys: Point, results: list[AttentionGradient]) -> None:
        shape, lane = results[0].shape, self._lane(results[0])
        *own, channel = axes(shape)
        point = Point()
        for axis, source in zip(own, (*self.pair[:GROUP], 0, self.pair[KEY]), strict=True):
            if isinstance(axis, Var) and isinstance(source, Var):
                point = point.inside({axis: keys.places[source]}, {axis: keys.limits.get(source, ())})
        point = standing_at(point, [channel], lane, (shape[-1] - 1 - lane,))
        value, *more = (self._first(self.sums[each], channel, lane) for each in results)
        self.emitter.finish(axes(shape), value, point, *more, points=product(shape))
