"""Attention over bfloat16 on a CPU with Intel's matrix unit, AMX. It rounds the weights to bfloat16, as eager does."""

from collections.abc import Sequence

from castiron.ir.attention import Attention
from castiron.ir.dtype import DType
from castiron.ir.index import Index, ceildiv, estimate, minimum
from castiron.ir.kernel import TILE, Mask, Matrix, MultiplyTiles, Scratch, Value
from castiron.ir.target import Target
from castiron.kernels.attention.cpu import ManyRows
from castiron.kernels.emitter import Emitter

_NEVER = Mask((-1,))


def suits_tiles(node: Attention, target: Target) -> bool:
    is_bfloat16 = all(scalar.dtype is DType.BF16 for scalar in (node.value, *node.keys, *node.queries))
    has_fixed_heads = all(isinstance(size, int) for size in (node.width, *node.depths))
    return "amx" in target.features and node.dtype is DType.F32 and is_bfloat16 and has_fixed_heads


class TileRows(ManyRows):
    """What ManyRows packs is packed again, two to a word: channels half a depth apart, and neighbouring keys."""

    def __init__(self, node: Attention, emitter: Emitter, target: Target) -> None:
        super().__init__(node, emitter, target, TILE)
        scratch, self.pairs = self.writer.scratch, self.block // 2
        self.halves = [estimate(depth) // 2 for depth in self.depths]
        self.query_words = [scratch(DType.I32, self.tiles * half * TILE) for half in self.halves]  # [tile, word, row]
        self.key_words = [scratch(DType.I32, self.block * half) for half in self.halves]  # [key, word]
        self.value_words = scratch(DType.I32, self.width * self.pairs)  # [channel, pair of keys]
        self.weight_words = scratch(DType.I32, self.pairs * TILE)  # [pair of keys, row]
        self.product = scratch(DType.F32, TILE * TILE)  # [channel, row]

    def _word(self, low: Value, high: Value) -> Value:
        """Of two floats that bfloat16 holds exactly."""
        writer = self.writer
        low, high = (writer.cast(value, DType.I32, "bitcast") for value in (low, high))
        low = writer.compute("shr", low, writer.constant(16, DType.I32))
        return writer.compute("or", writer.compute("and", low, writer.constant(0xFFFF, DType.I32)), high)

    def _pair_halves(self, floats: Scratch, words: Scratch, count: Index, most: int, half: int) -> None:
        """In each of `count` runs of floats, the first half is paired with the second."""
        with self.writer.loop("run", 0, count, most) as run, self._vectors(half) as at:
            halves = (self._read(floats, (2 * run + n) * half + at + self.lane) for n in (0, 1))
            self.writer.write(words, run * half + at + self.lane, self._word(*halves))

    def _start(self) -> tuple[Index, Index]:
        limits = super()._start()
        for floats, words, half in zip(self.queries, self.query_words, self.halves, strict=True):
            self._pair_halves(floats, words, self.used, self.tiles, half * TILE)
        return limits

    def _pack(self, base: Index) -> None:
        super()._pack(base)
        writer, count = self.writer, minimum(self.block, self.node.length - base)
        for floats, words, half in zip(self.keys, self.key_words, self.halves, strict=True):
            self._pair_halves(floats, words, ceildiv(count, TILE) * TILE, self.block, half)
        with writer.loop("group", 0, ceildiv(count, TILE), self.block // TILE) as group:
            with self._vectors(self.width) as at:

                def value(key: Index) -> Value:
                    place = key * self.width + at + self.lane
                    return writer.read(self.values, place, writer.mask([count - 1 - key]), stable=False)

                for n, turned in self._turn(lambda n: self._word(*(value(group * TILE + 2 * n + x) for x in (0, 1)))):
                    writer.write(self.value_words, (at + n) * self.pairs + group * self.lanes + self.lane, turned)

    def _multiply(self, number: int, tile: Index, key: Index) -> None:
        half = self.halves[number]
        keys = Matrix(self.key_words[number], key * half, half)
        queries = Matrix(self.query_words[number], tile * half * TILE, TILE)
        self.writer.append(
            MultiplyTiles(Matrix(self.scores[number], key * TILE, TILE), keys, queries, half, TILE, _NEVER)
        )

    def _add_values(self, tile: Index, first: Index, end: Index, fades: Sequence[Value] | None) -> None:
        writer = self.writer
        start, stop = first // TILE * self.lanes, ceildiv(end, TILE) * self.lanes
        with writer.loop("pair", start, stop, self.pairs) as pair:
            for part in range(0, TILE, self.lanes):
                weights = []
                for key in (2 * pair, 2 * pair + 1):
                    seen = writer.mask([key - first, end - 1 - key])
                    weight = writer.read(self.scores[0], key * TILE + part + self.lane, seen, stable=False)
                    weights.append(writer.cast(writer.cast(weight, DType.BF16), DType.F32))
                writer.write(self.weight_words, pair * TILE + part + self.lane, self._word(*weights))
        with writer.loop("group", 0, self.width // TILE) as group:
            values = Matrix(self.value_words, group * TILE * self.pairs + start, self.pairs)
            operands = values, Matrix(self.weight_words, start * TILE, TILE)
            writer.append(MultiplyTiles(Matrix(self.product, 0, TILE), *operands, stop - start, TILE, _NEVER))
            with writer.loop("channel", 0, TILE) as channel:
                places = (channel * TILE + part + self.lane for part in range(0, TILE, self.lanes))
                self._add_channel(tile, group * TILE + channel, [self._read(self.product, at) for at in places], fades)
