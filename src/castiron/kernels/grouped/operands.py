"""How the kernels of a grouped matmul read its operands and hand on its sums."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from castiron.ir.dtype import DType
from castiron.ir.graph import Input
from castiron.ir.grouped import BLOCK, Grouped
from castiron.ir.index import Index, Var, exact_quotient, leaves
from castiron.ir.kernel import Argument, Value
from castiron.ir.scalar import Load, Scalar, walk
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.contraction import inlined, plain_memory


@dataclass(frozen=True)
class At:
    """Where an axis stands in a kernel. It is real where each limit is at least zero."""

    place: Index
    limits: tuple[Index, ...] = ()


def below(place: Index, size: Index) -> At:
    return At(place, (size - 1 - place,))


class Operands:
    def __init__(self, node: Grouped, emitter: Emitter) -> None:
        self.node, self.emitter, self.writer = node, emitter, emitter.writer
        names = "row", "result", "group", "column", "k"
        self._axes = {name: Var(f"the_{name}", extent) for name, extent in zip(names, node.space, strict=True)}

    def _point(self, places: Mapping[str, At]) -> Point:
        axes = self._axes
        return Point({axes[x]: at.place for x, at in places.items()}, {axes[x]: at.limits for x, at in places.items()})

    def get(self, scalar: Scalar, **places: At) -> Value:
        """One of the node's scalars. Name the axes that it depends on: row, group, column and k."""
        position = [axis if name in places else 0 for name, axis in self._axes.items()]
        return self.emitter.scalar(self.node, scalar, position, self._point(places))

    def factor(self, scalar: Scalar, **places: At) -> Value:
        """Like `get`, but zero past the end of K."""
        value, writer, position = self.get(scalar, **places), self.writer, tuple(self._axes.values())
        if (found := plain_memory(scalar, self.node.space, position)) and self._axes["k"] in leaves(found[1]):
            return value
        return writer.where(places["k"].limits, value)

    def word_memory(self, dtype: DType) -> tuple[Input, Index] | None:
        """If each column's codes lie side by side in whole words of `dtype`: the input, and the column's first word."""
        node, group, column = self.node, self._axes["group"], self._axes["column"]
        block, byte = Var("block", node.size_k // BLOCK), Var("byte", BLOCK // 2)
        found = plain_memory(node.right, node.space, (0, 0, group, column, BLOCK * block + 2 * byte))
        if node.scales is None or found is None:
            return None
        # A kernel sees each of its arguments as one type.
        if any(found[0] in _inputs(scalar) for scalar in node.scalars if scalar is not node.right):
            return None
        start = found[1] - byte - BLOCK // 2 * block * (block.extent != 1)
        first = exact_quotient(start, dtype.size)
        return None if first is None or not leaves(start).isdisjoint((block, byte)) else (found[0], first)

    def words_at(self, dtype: DType, group: At, column: At) -> tuple[Argument, Index]:
        found = self.word_memory(dtype)
        assert found is not None
        memory = replace(self.emitter.argument(found[0].argument), dtype=dtype)
        return memory, self._point({"group": group, "column": column}).place(found[1])

    def words(self, dtype: DType, group: At, column: At, word: At) -> Value:
        """Several codes at once, with the first in the lowest bits. It needs `word_memory`."""
        memory, start = self.words_at(dtype, group, column)
        return self.writer.read(memory, start + word.place, self.writer.mask((*column.limits, *word.limits)))

    def formula(self, function: Callable[..., Scalar], *values: Value) -> Value:
        """A function of scalars, applied to registers."""
        point = Point()
        for number, value in enumerate(values):
            point.members[Input((), value.dtype, self.node.device, -1 - number, ())] = value
        body = function(*(Load(stand_in, ()) for stand_in in point.members))
        return self.emitter.scalar(self.node, body, [0] * len(self._axes), point)

    def bias(self, group: At, column: At) -> Value:
        if self.node.bias is None:
            return self.writer.constant(0, DType.F32)
        return self.writer.cast(self.get(self.node.bias, group=group, column=column), DType.F32)

    def finish(self, row: At, result: At, *sums: Value) -> None:
        """Takes the sums of a result's columns, with the bias in them."""
        value = self.formula(self.node.gate, *sums) if self.node.gate else sums[0]
        position = self._axes["row"], self._axes["result"]
        self.emitter.finish(position, value, self._point({"row": row, "result": result}))

    def left_copy(self, dtype: DType) -> Argument:
        """Room for the left operand, as a launch before the matmul stages it."""
        return self.emitter.temporary("left", dtype, self.node.shape[0] // self.node.share, self.node.size_k)


def _inputs(scalar: Scalar) -> set[object]:
    return {part.node for part in walk(inlined(scalar)) if isinstance(part, Load)}
