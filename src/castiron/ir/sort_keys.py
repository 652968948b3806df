"""Integer keys that order as Sort orders values, so that every sort and selection compares only int64."""

from castiron.ir.dtype import DType
from castiron.ir.index import Index
from castiron.ir.scalar import Scalar, apply, bitcast, position, select

LONGEST_SORT = 2**31 - 1  # positions travel beside their keys in 32 bits


def order_key(value: Scalar, descending: bool) -> Scalar:
    """An int64 that is smaller if the value comes earlier. It fits in an int32 unless the value has 8 bytes."""
    dtype = value.dtype
    if dtype.is_float:
        real, whole = value.to(dtype.widened), DType.I64 if dtype.size == 8 else DType.I32
        bits = bitcast(real, whole)
        size = bits & whole.highest
        key = select(real.ne(real), whole.highest, select(bits < 0, -size, size))
    elif dtype in (DType.U32, DType.U64):
        whole = DType.I64 if dtype.size == 8 else DType.I32
        key = bitcast(value, whole) ^ whole.lowest
    else:
        key = value
    return ~key.to(DType.I64) if descending else key.to(DType.I64)


def can_pack(dtype: DType) -> bool:
    return dtype.size <= 4


def packed_key(value: Scalar, descending: bool, place: Index) -> Scalar:
    """A key with its position in the lower half. No two are equal, and none is the largest int64."""
    return apply("shl", order_key(value, descending), 32) | position(place)


def unpack_position(packed: Scalar) -> Scalar:
    return packed & 0xFFFFFFFF
