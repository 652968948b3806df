"""The first step of a split reduction."""

from dataclasses import dataclass

from castiron.ir.graph import Computed
from castiron.ir.layout import Shape
from castiron.ir.scalar import Scalar


@dataclass(frozen=True, eq=False, repr=False)
class Partial(Computed):
    """A reduction that is nearly done: combining along the first dimension finishes it.

    With `by_columns` the reduced axes are the rows of its kernel, and each part covers a block of them.
    """

    extents: Shape
    op: str
    body: Scalar
    by_columns: bool

    @property
    def space(self) -> Shape:
        return self.shape[1:] + self.extents

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.body,)
