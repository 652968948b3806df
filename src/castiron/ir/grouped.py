"""Grouped matmul, in which each row chooses its own matrix, and the MXFP4 format that those matrices may have."""

from dataclasses import dataclass

from castiron.ir.builder import Builder, bind_axes, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Node, Template
from castiron.ir.index import Index
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Scalar, apply, bitcast, position, rewrite

BLOCK = 32  # weights that share a scale


def e2m1(top: Scalar) -> Scalar:
    """The float32 for the code in the highest four bits of an int32. Its other bits may be anything."""
    # With a leading one, the codes mean 0.5, 0.75, 1, 1.5 and so on. The first two are subnormal, and are 0 and 0.5.
    normal = (apply("shr", top, 6) & 7 << 22) + (126 << 23)
    subnormal = bitcast(apply("fma", bitcast(normal, DType.F32), 2, -1), DType.I32)
    return bitcast(apply("min", normal, subnormal) | (top & -(1 << 31)), DType.F32)


def e8m0(scale: Scalar) -> Scalar:
    """2 ** (scale - 127) as a float32, except that 0 gives zero and 255 infinity."""
    return bitcast(apply("shl", scale.to(DType.I32), 23), DType.F32)


@dataclass(frozen=True)
class Swiglu:
    """Makes one result of a gate and the column after it."""

    alpha: float
    limit: float

    def __call__(self, gate: Scalar, up: Scalar) -> Scalar:
        gate = apply("min", gate, self.limit)
        up = apply("min", apply("max", up, -self.limit), self.limit)
        return gate / (1 + apply("exp", gate * -self.alpha)) * (up + 1)


@dataclass(frozen=True, eq=False, repr=False)
class Grouped(Template):
    """For each row, the float32 sum along K of `left` times the weights of the row's group, plus `bias`.

    Its space is the shape, then groups, columns of a matrix, and K. `group` depends on the row alone, and must be
    in range. `left` depends on K and on row // share. The rest depend on the last three axes.

    With `scales`, the weights are MXFP4, and `right` is the byte that holds each. With `gate`, a matrix has two columns
    for each of the result's.
    """

    groups: Index
    size_k: Index
    group: Scalar
    left: Scalar
    right: Scalar
    share: int = 1
    scales: Scalar | None = None
    bias: Scalar | None = None
    gate: Swiglu | None = None

    @property
    def parts(self) -> int:
        return 2 if self.gate else 1

    @property
    def space(self) -> Shape:
        return (*self.shape, self.groups, self.shape[1] * self.parts, self.size_k)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(x for x in (self.left, self.right, self.group, self.scales, self.bias) if x is not None)

    @property
    def weight(self) -> Scalar:
        if self.scales is None:
            return self.right
        shift = position(28 - axes(self.space)[-1] % 2 * 4).to(DType.I32)
        return e2m1(apply("shl", self.right.to(DType.I32), shift)) * e8m0(self.scales)

    def decompose(self, builder: Builder) -> Node:
        shape = self.shape[0], *self.space[2:4]
        row, group, column, k = axes((*shape, self.size_k))
        moved = bind_axes(self.space, (row, 0, group, column, k))
        left, right = (rewrite(x, moved).to(self.dtype) for x in (self.left, self.weight))
        sums: Node = builder.add(Contract(shape, self.dtype, self.device, (self.size_k,), left, right))
        if (bias := self.bias) is not None:
            products = sums
            sums = builder.map(shape, lambda at: load(products, at) + rewrite(bias, moved).to(self.dtype))

        def result(at: Shape) -> Scalar:
            found = [load(sums, (at[0], self.group, at[1] * self.parts + part)) for part in range(self.parts)]
            return self.gate(*found) if self.gate else found[0]

        return builder.map(self.shape, result)
