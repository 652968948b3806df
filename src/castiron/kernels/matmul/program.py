"""The one tile program of a matmul (GEMM), a grouped matmul, and a convolution as an implicit GEMM, on every target."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from castiron.ir.index import Var
from castiron.ir.kernel import Mask, Register, Value
from castiron.kernels.writer import Writer

Tile = TypeVar("Tile")


@dataclass(frozen=True)
class Step:
    """The operands for one block of K. A dual matmul has two right ones, each with an accumulator of its own."""

    left: Value
    rights: Sequence[Value]
    lanes: tuple[Var, Var, Var]  # M, N and K
    options: dict[str, Any] = field(default_factory=dict)  # the Dot's other fields
    scales: Sequence[Sequence[Value]] = ((),)  # for each product, factors that are the same along the block of K
    offset: Value | None = None  # it is added to the product
    accumulator: int = 0  # that of the first right operand


class Staging(ABC, Generic[Tile]):
    """A target's part: which output tiles a task has, and how the operands get from memory to the Dots."""

    writer: Writer

    @abstractmethod
    def output_tiles(self) -> Iterator[Tile]:
        """Each inside its loop. A tile may come again for more of K, with the same accumulators."""

    @abstractmethod
    def accumulators(self, tile: Tile) -> list[Register]: ...

    @abstractmethod
    def steps(self, tile: Tile) -> Iterator[Step]:
        """Each inside the K loop."""

    @abstractmethod
    def epilogue(self, tile: Tile, totals: Sequence[Value]) -> None: ...


def write_matmul(staging: Staging[Tile]) -> None:
    for tile in staging.output_tiles():
        totals = staging.accumulators(tile)
        for step in staging.steps(tile):
            for total, right, scales in zip(totals[step.accumulator :], step.rights, step.scales, strict=False):
                staging.writer.assign(total, _multiply_add(staging.writer, step, right, scales, total))
        staging.epilogue(tile, totals)


def _multiply_add(writer: Writer, step: Step, right: Value, scales: Sequence[Value], total: Value) -> Value:
    zero, options = writer.constant(0, total.dtype), step.options
    if scales:
        scale = scales[0] if len(scales) == 1 else writer.compute("mul", *scales)
        return writer.compute("fma", writer.dot(step.left, right, zero, step.lanes), scale, total)
    if step.offset is not None:
        so_far = writer.where(options["accumulates"], total)
        total, options = writer.compute("add", so_far, step.offset), options | {"accumulates": Mask()}
    return writer.dot(step.left, right, total, step.lanes, **options)
