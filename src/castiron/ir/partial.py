"""The first step of a split reduction."""

from dataclasses import dataclass

from castiron.ir.graph import Computed
from castiron.ir.index import Index, product
from castiron.ir.layout import Shape
from castiron.ir.scalar import Scalar


@dataclass(frozen=True, eq=False, repr=False)
class Partial(Computed):
    """A reduction that is nearly done: combining along the first dimension finishes it.

    With `by_columns` the reduced axes are the rows of its kernel, and each part covers a block of them. The kept axes
    are the columns, but for those of `batch`, which lie outside the rows and have parts of their own.
    """

    extents: Shape
    op: str
    body: Scalar
    by_columns: bool
    batch: tuple[int, ...] = ()

    @property
    def parts(self) -> Index:
        return self.shape[0]

    @property
    def batch_size(self) -> Index:
        return product(self.space[axis] for axis in self.batch)

    @property
    def space(self) -> Shape:
        return self.shape[1:] + self.extents

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, repr=False)
class Moments(Partial):
    """A mean and a variance in one pass down columns.

    Along the first dimension lie every part's count, then their sums, then their sums of squares about their own means.
    """

    @property
    def parts(self) -> Index:
        return self.shape[0] // 3
