"""Element types."""

from enum import Enum


class DType(Enum):
    """An element type. Its label is PyTorch's name for it."""

    BOOL = ("bool", 1, "bool")
    U8 = ("uint8", 1, "unsigned")
    U16 = ("uint16", 2, "unsigned")
    U32 = ("uint32", 4, "unsigned")
    U64 = ("uint64", 8, "unsigned")
    I8 = ("int8", 1, "signed")
    I16 = ("int16", 2, "signed")
    I32 = ("int32", 4, "signed")
    I64 = ("int64", 8, "signed")
    F8E4M3 = ("float8_e4m3fn", 1, "float")
    F8E5M2 = ("float8_e5m2", 1, "float")
    F16 = ("float16", 2, "float")
    BF16 = ("bfloat16", 2, "float")
    F32 = ("float32", 4, "float")
    F64 = ("float64", 8, "float")

    def __init__(self, label: str, size: int, kind: str) -> None:
        self.label = label
        self.size = size
        self.is_float = kind == "float"
        self.is_signed = kind == "signed"
        self.is_integer = kind in ("signed", "unsigned")
        # These can be loaded, stored, selected and cast, and nothing else: arithmetic happens in `widened`.
        self.storage_only = (self.is_float and size < 4) or (kind == "unsigned" and size > 1)

    @property
    def widened(self) -> "DType":
        """The type in which arithmetic on this one is done."""
        if not self.storage_only:
            return self
        return DType.F32 if self.is_float else DType.I64

    @property
    def lowest(self) -> float | int:
        if self.is_float:
            return float("-inf")
        return -(1 << 8 * self.size - 1) if self.is_signed else 0

    @property
    def highest(self) -> float | int:
        if self.is_float:
            return float("inf")
        return (1 << 8 * self.size - self.is_signed) - 1 if self.is_integer else 1

    def __repr__(self) -> str:
        return self.name.lower()

    __str__ = __repr__
