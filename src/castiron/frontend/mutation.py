"""Calls to PyTorch that mutate some operands. The memory planner copies such an operand only if its old value is
needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.fallback import Kind, call_eager
from castiron.frontend.values import Meta, Value
from castiron.ir.dtype import DType
from castiron.ir.graph import Call, Result
from castiron.ir.index import Index
from castiron.ir.operators import Host


@dataclass(frozen=True)
class WriteTarget:
    """What an operator writes: a base, or a strided view of its memory."""

    base: int
    window: tuple[Index, ...] = ()  # the offset from the base's first element, then the shape, then the strides


@dataclass(frozen=True)
class _MutatingCall:
    """Takes the operands that are only read, the bases, and sizes. Gives the bases, then what `function` gives."""

    function: Callable[..., Sequence[Any]]
    bases: tuple[int, int]  # where they are among the values
    # For each value of `function`: which of ours it is, and where the numbers of its window are.
    sources: tuple[tuple[int, int, int], ...]

    def __call__(self, *values: Any) -> list[Any]:
        passed = []
        for number, start, stop in self.sources:
            value = values[number]
            if stop > start:
                middle = (start + 1 + stop) // 2
                offset = value.storage_offset() + values[start]
                value = value.as_strided(values[start + 1 : middle], values[middle:stop], offset)
            passed.append(value)
        return [*values[slice(*self.bases)], *self.function(*passed)]


class MutatingContext(Context):
    """A Context for `call_eager` whose Call overwrites its bases."""

    def __init__(self, ctx: Context, op: Any, fake: Any, bases: Sequence[Value]) -> None:
        super().__init__(ctx.lowerer, ctx.node, ctx.name, fake, ctx.args, ctx.kwargs)
        self.op, self.bases = op, bases
        self._targets: dict[Value, WriteTarget] = {}
        self._written: list[Value] = []

    def argument(self, target: WriteTarget) -> Value:
        """What to pass in the place of a tensor that is written."""
        value = replace(self.bases[target.base])
        self._targets[value] = target
        return value

    def run(self, args: Any, kwargs: Any, kind: Kind) -> tuple[Any, list[Value]]:
        """The operator's own results, and the bases as it leaves them."""
        return call_eager(self, args, kwargs, kind, pure=False), self._written

    def call(
        self, operator: Any, operands: Any, results: Any, sizes: Any = (), defines: Any = (), pure: bool = True
    ) -> list[Value]:
        read = [value for value in operands if value not in self._targets]
        stored = tuple(value.stored for value in (*read, *self.bases))
        numbers, sources = list(sizes), []
        for value in operands:
            target, start = self._targets.get(value), len(stored) + len(numbers)
            numbers += target.window if target else ()
            sources.append(
                (len(read) + target.base if target else read.index(value), start, len(stored) + len(numbers))
            )
        sources += [(len(stored) + n, 0, 0) for n in range(len(sizes))]
        host = Host(
            operator.name, operator.kind, _MutatingCall(operator.function, (len(read), len(stored)), tuple(sources))
        )
        metas: list[Meta] = [*(base.eager for base in self.bases), *results]
        call = self.builder.add(
            Call((), DType.BOOL, self.device, host, stored, tuple(numbers), len(metas), tuple(defines), pure)
        )
        values = []
        for n, meta in enumerate(metas):
            overwrites = len(read) + n if n < len(self.bases) else None
            node = Result(meta.node_shape, meta.dtype, meta.device, call, n, meta.node_strides, overwrites)
            values.append(Value(self.builder.add(node)))
        self._written = values[: len(self.bases)]
        return values[len(self.bases) :]
