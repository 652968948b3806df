"""What each operation means, for whole tensors. The graph and kernel interpreters share this."""

import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from castiron.ir.dtype import DType
from castiron.ir.scalar import Const

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.label)


def bits(values: Tensor) -> Tensor:
    """The same memory as plain integers, which PyTorch can move about whatever they stand for."""
    return values.view(_BITS[values.element_size()])


def from_bits(values: Tensor, dtype: DType) -> Tensor:
    return values != 0 if dtype is DType.BOOL else values.view(torch_dtype(dtype))


def constant(value: Const) -> Tensor:
    return torch.tensor(value.value, dtype=torch_dtype(value.dtype), device="cpu")


def select(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(condition, bits(then), bits(otherwise)).view(then.dtype)


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    negates = (b < 0) & (b + 1 == 0)  # the least integer over -1 would trap
    quotient = torch.div(a, b.masked_fill(negates | (b == 0), 1), rounding_mode="trunc")
    return torch.where(negates, -a, quotient).masked_fill(b == 0, 0)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.fmod(a.double(), b.double()).to(a.dtype)  # in float32, PyTorch's overflows on a huge quotient
    return (a - _quotient(a, b) * b).masked_fill(b == 0, 0)


def _mulhi(a: Tensor, b: Tensor) -> Tensor:
    return ((a.long() & 0xFFFFFFFF) * (b.long() & 0xFFFFFFFF) >> 32).int()


def _e2m1(code: Tensor) -> Tensor:
    """The four-bit float in the lowest bits."""
    return ((code & 8) << 28 | (code & 7) << 22).view(torch.float32) * 2.0**126


# Every other operation is the function of the same name in PyTorch.
_FUNCTIONS: Mapping[str, Callable[..., Tensor]] = {
    "fma": lambda a, b, c: torch.addcmul(c.double(), a.double(), b.double()).to(a.dtype),
    "quotient": _quotient,
    "remainder": _remainder,
    "mulhi": _mulhi,
    "dot2": lambda a, b, c: c + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16),
    "dot4": lambda a, b, c: sum(((a >> n & 255) * (b << 24 - n >> 24) for n in (0, 8, 16, 24)), c),
    "dot2_bf16": lambda a, b, c: sum(
        (x.view(torch.float32) * y.view(torch.float32) for x, y in ((a & ~0xFFFF, b & ~0xFFFF), (a << 16, b << 16))), c
    ),
    "e2m1": lambda word, scale, n: (_e2m1(word.int() >> 4 * n) * scale.float()).bfloat16(),
    "e2m1_bits": lambda code: bits(_e2m1(code)),
    "max": torch.maximum,
    "min": torch.minimum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "select": select,
}


def compute(op: str, operands: Sequence[Tensor], dtype: DType) -> Tensor:
    """One of `scalar.OPERATIONS`, or a cast, bitcast or select, with a result of `dtype`."""
    if op == "cast":
        return operands[0].to(torch_dtype(dtype))
    if op == "bitcast":
        return from_bits(bits(operands[0]), dtype)
    return (_FUNCTIONS.get(op) or getattr(torch, op))(*operands)


def fold(op: str, values: Tensor, dim: int) -> Tensor:
    """Combines along a dimension that isn't empty, and leaves it with size one."""
    if op in ("max", "min"):
        return (torch.amax if op == "max" else torch.amin)(values, dim, keepdim=True)
    return (torch.sum if op == "add" else torch.prod)(values, dim, keepdim=True).to(values.dtype)


def running_fold(op: str, values: Tensor, dim: int) -> Tensor:
    if op in ("max", "min"):
        return (torch.cummax if op == "max" else torch.cummin)(values, dim).values
    return {"add": torch.cumsum, "mul": torch.cumprod, "logaddexp": torch.logcumsumexp}[op](values, dim).to(
        values.dtype
    )


def store(memory: Tensor, offsets: Tensor, values: Tensor, op: str | None) -> None:
    """Writes each value in turn, or combines it with what is there. All three tensors have one dimension."""
    if op is None:
        bits(memory).scatter_(0, offsets, bits(values))
    else:
        memory.scatter_reduce_(0, offsets, values, {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}[op])
