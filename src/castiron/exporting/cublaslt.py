"""Which of a program's library calls c/cublaslt.c can make, and what it needs to know of each."""

from castiron.ir.dtype import DType
from castiron.ir.index import estimate, nonnegative
from castiron.ir.operators import Host
from castiron.ir.program import Invoke, View
from castiron.options import Options
from castiron.passes.matmul.library import LibraryMatmul

_TYPES = {DType.F32: 0, DType.F64: 1, DType.F16: 2, DType.BF16: 14}  # cudaDataType
_FLOAT32, _FLOAT64, _TF32 = 68, 70, 77  # cublasComputeType_t


def _runs_along(view: View, dim: int) -> bool:
    """Whether this one of a matrix's last two dimensions is contiguous, with no overlap along the other."""
    other = -3 - dim
    apart = view.shape[other] == 1 or estimate(view.strides[other]) >= estimate(view.shape[dim])
    return (view.strides[dim] == 1 or view.shape[dim] == 1) and apart


def is_supported(step: Invoke) -> bool:
    if not isinstance(step.operator, Host) or not isinstance(step.operator.function, LibraryMatmul):
        return False
    left, right, *addends = step.operands
    return (
        all(_runs_along(view, -1) or _runs_along(view, -2) for view in (left, right))
        and all(view.strides == (1,) if len(view.shape) == 1 else _runs_along(view, -1) for view in addends)
        and nonnegative(left.shape[-1] - 1)
    )


def matmul_types(step: Invoke, options: Options) -> tuple[int, ...]:
    """The fields of a ci_matmul."""
    assert isinstance(step.operator, Host) and isinstance(step.operator.function, LibraryMatmul)
    operand = step.operands[0].dtype
    result = operand.widened if step.operator.function.widen else operand
    is_inexact = operand is DType.F32 and options.tf32_matmul
    compute = _FLOAT64 if operand is DType.F64 else _TF32 if is_inexact else _FLOAT32
    return _TYPES[operand], _TYPES[result], compute, result.size
