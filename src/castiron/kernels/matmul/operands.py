"""Takes a Contract's operand apart, to find what a GPU's tensor cores can be given straight from memory."""

from dataclasses import dataclass, replace

from castiron.ir.builder import bind_axes
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Input
from castiron.ir.index import Index, Var, substitute
from castiron.ir.kernel import Value
from castiron.ir.layout import Shape
from castiron.ir.scalar import Apply, Const, Guard, Holds, Load, Scalar
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.contraction import inlined

_FP8 = {DType.F8E4M3, DType.F8E5M2}


@dataclass(frozen=True)
class Operand:
    """`core` times `scale` where every bound is at least zero, and zero elsewhere."""

    core: Scalar
    bounds: tuple[Index, ...] = ()
    scale: Scalar | None = None

    @property
    def is_load(self) -> bool:
        """Whether it is zero wherever its read is masked off."""
        core = self.core
        while isinstance(core, Apply) and core.op == "cast":
            (core,) = core.operands
        return isinstance(core, Load) and isinstance(core.node, Input)


def _is_zero(scalar: Scalar) -> bool:
    if isinstance(scalar, Apply) and scalar.op == "cast":
        return _is_zero(scalar.operands[0])
    return isinstance(scalar, Const) and scalar.value == 0


def _bounds(condition: Scalar) -> tuple[Index, ...] | None:
    if isinstance(condition, Holds):
        return (condition.index,)
    if isinstance(condition, Apply) and condition.op == "and":
        first, second = map(_bounds, condition.operands)
        return None if first is None or second is None else first + second
    return None


def _is_widening(scalar: Scalar) -> bool:
    if not isinstance(scalar, Apply) or scalar.op != "cast":
        return False
    source = scalar.operands[0].dtype
    return source.size < scalar.dtype.size and (
        source.is_float if scalar.dtype.is_float else scalar.dtype.is_signed and source.is_signed
    )


def take_apart(scalar: Scalar) -> Operand:
    bounds: tuple[Index, ...] = ()
    scale = None
    while True:
        if isinstance(scalar, Guard) and _is_zero(scalar.otherwise) and (found := _bounds(scalar.condition)):
            scalar, bounds = scalar.then, bounds + found
        elif _is_widening(scalar) and scalar.dtype.size >= 4:
            (scalar,) = scalar.children
        elif scale is None and isinstance(scalar, Apply) and scalar.op == "mul" and _is_widened_fp8(scalar.operands[0]):
            scalar, scale = scalar.operands
        else:
            return Operand(scalar, bounds, scale)


def _is_widened_fp8(scalar: Scalar) -> bool:
    return scalar.dtype is DType.F32 and _is_widening(scalar) and scalar.children[0].dtype in _FP8


def operands_of(node: Contract, in_job: bool = True) -> tuple[Operand, Operand]:
    left, right = (take_apart(inlined(scalar) if in_job else scalar) for scalar in node.scalars)
    return left, right


def dot_dtype(left: DType, right: DType, total: DType) -> DType | None:
    """The dtype in which a Dot takes such operands, or None if it can't. Either fp8 stands for both."""
    if total is DType.F32 and ((left is right and left in (DType.F16, DType.BF16)) or {left, right} <= _FP8):
        return left
    if total is DType.I32 and left is right is DType.I8:
        return left
    return total if total.is_float else None


def load_operand(
    emitter: Emitter, node: Contract, operand: Operand, position: Shape, point: Point, k_lane: Var
) -> tuple[Value, Value | None]:
    """A tile that is zero outside the operand's bounds, and a scale that is the same along the tile's K."""
    writer, axes = emitter.writer, bind_axes(node.space, position)
    point = replace(point, bounds=(*point.bounds, *(substitute(bound, axes) for bound in operand.bounds)))
    value = emitter.scalar(node, operand.core, position, point)
    scale = None if operand.scale is None else emitter.scalar(node, operand.scale, position, point)
    zeroed = operand.is_load
    if scale is not None and k_lane in writer.lanes_of(scale):
        value, scale, zeroed = writer.compute("mul", writer.cast(value, DType.F32), scale), None, False
    return value if zeroed else writer.where(emitter.mask(point, ()), value), scale
