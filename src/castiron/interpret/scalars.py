"""Computes scalar expressions at every point of a space at once, with one broadcast dimension for each axis."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from castiron.errors import InternalError
from castiron.interpret.indices import Variables, counting
from castiron.interpret.operations import bits, compute, constant, from_bits, select, torch_dtype
from castiron.ir.dtype import DType
from castiron.ir.graph import Node, Origin
from castiron.ir.index import Index, Var
from castiron.ir.layout import Shape, axes
from castiron.ir.program import Failure
from castiron.ir.scalar import Apply, Const, Ensure, Guard, Holds, Load, Position, Scalar, walk


def error_of(failure: Failure) -> Exception:
    return (IndexError if failure.kind == "index" else RuntimeError)(str(failure))


class Space:
    """A space with at least one point. If it is `precise`, every float is a float64, in `nodes` too."""

    def __init__(
        self, space: Shape, sizes: Variables, nodes: Mapping[Node, Tensor], origin: Origin | None, precise: bool
    ) -> None:
        self.shape = sizes.ints(space)
        self.variables = Variables(dict(sizes.values))
        for dim, axis in enumerate(axes(space)):
            if isinstance(axis, Var):
                self.variables.values[axis] = counting(0, self.shape[dim], dim, len(space))
        self.nodes, self.origin, self.precise = nodes, origin, precise
        self.values: dict[Scalar, Tensor] = {}

    def held_as(self, dtype: DType) -> DType:
        return DType.F64 if self.precise and dtype.is_float else dtype

    def cast(self, values: Tensor, dtype: DType) -> Tensor:
        return values.to(torch_dtype(self.held_as(dtype)))

    def evaluate(self, root: Scalar, where: Tensor | None = None) -> Tensor:
        """The value, with size one along the axes that it ignores. Checks count only at the points of `where`."""
        parts = list(walk(root))
        for part in parts:
            if part not in self.values:
                self.values[part] = self.cast(self._value(part), part.dtype)
        # Values come first and can't fail. Then a pass from the root down finds the points that reach each part.
        reached = {root: torch.tensor(True) if where is None else where}
        for part in reversed(parts):
            reach = [reached[part]] * len(part.children)
            if isinstance(part, Guard):
                reach[1:] = reach[0] & self.values[part.condition], reach[0] & ~self.values[part.condition]
            for child, points in zip(part.children, reach, strict=True):
                known = reached.setdefault(child, points)
                reached[child] = known if known is points else known | points
        for part in parts:
            if isinstance(part, Load):
                self.check_position(part.position, self.nodes[part.node].shape, reached[part])
            elif isinstance(part, Ensure) and (reached[part] & ~self.values[part.condition]).any():
                raise error_of(Failure("value", part.message, self.origin))
        value = self.values[root]
        return value if value.dim() else value.view([1] * len(self.shape))

    def coordinate(self, index: Index | Scalar) -> Tensor:
        return self.values[index] if isinstance(index, Scalar) else self.variables.tensor(index)

    def check_position(self, position: Sequence[Index | Scalar], shape: Sequence[int], reached: Tensor) -> None:
        for dim, (index, size) in enumerate(zip(position, shape, strict=True)):
            at = self.coordinate(index)
            outside = (at < 0) | (at >= size)
            if outside.any() and (outside := outside & reached).any():
                value = int(at.expand(outside.shape)[outside][0])
                message = f"index out of range: {value} for dimension {dim} with size {size}"
                if isinstance(index, Scalar):
                    raise error_of(Failure("index", message, self.origin))
                raise InternalError(f"the unchecked position {index} goes astray in {self.origin}: {message}")

    def _value(self, part: Scalar) -> Tensor:
        operands = [self.values[child] for child in part.children]
        match part:
            case Const():
                return constant(part)
            case Position():
                return self.variables.tensor(part.index)
            case Holds():
                return self.variables.tensor(part.index) >= 0
            case Apply(op="bitcast" | "nextafter"):
                stored = [x.to(torch_dtype(child.dtype)) for x, child in zip(operands, part.operands, strict=True)]
                return compute(part.op, stored, part.dtype)
            case Apply():
                return compute(part.op, operands, self.held_as(part.dtype))
            case Guard():
                return select(*operands)
            case Ensure():
                return operands[1]
            case Load():
                return self._load(part)
        raise InternalError(f"the interpreter doesn't know {type(part).__name__}")

    def _load(self, load: Load) -> Tensor:
        source = self.nodes[load.node]
        if source.numel() == 0:
            return torch.zeros((), dtype=torch_dtype(load.dtype))
        position = zip(load.position, source.shape, strict=True)
        found = bits(source)[tuple(self.coordinate(i).clamp(0, n - 1) for i, n in position)]
        return from_bits(found, self.held_as(load.dtype))
