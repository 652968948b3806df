"""An entry point's inputs and outputs, as the manifest and the C interface describe them."""

from dataclasses import dataclass
from typing import Any

UNLIMITED = (1 << 63) - 1
MAX_RANK = 16
# By PyTorch's name: the number in castiron.h, and the name in a safetensors file. The last two are only for weights.
DTYPES = {
    "bool": (0x0806, "BOOL"),
    **{f"int{bits}": (bits << 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (bits << 8 | 1, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (bits << 8 | 2, f"F{bits}") for bits in (16, 32, 64)},
    "bfloat16": (0x1004, "BF16"),
    "float8_e4m3fn": (0x080A, "F8_E4M3"),
    "float8_e5m2": (0x080C, "F8_E5M2"),
    "float8_e8m0fnu": (0x080E, "F8_E8M0"),
    "complex64": (0x4005, "C64"),
}


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    sizes: tuple[tuple[int, int], ...]  # the least and the most of each
    is_number: bool = False
    is_written: bool = False

    def to_json(self) -> dict[str, Any]:
        shape = [
            low if low == high else {"min": low, "max": None if high == UNLIMITED else high} for low, high in self.sizes
        ]
        return {
            "name": self.name,
            "dtype": self.dtype,
            "shape": shape,
            "number": self.is_number,
            "written": self.is_written,
        }

    def __str__(self) -> str:
        sizes = (str(low) if low == high else f"{low}..{'' if high == UNLIMITED else high}" for low, high in self.sizes)
        return f"{self.dtype}{'' if self.is_number else '[' + ', '.join(sizes) + ']'}{', written' * self.is_written}"


@dataclass(frozen=True)
class Signature:
    """A structure is {"port": number}, {"constant": value}, {"float": "inf"}, {"tuple" or "list": [part, ...]} or
    {"dict" or "namedtuple": [[key, part], ...]}."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    conditions: tuple[str, ...]  # between inputs
    arguments: tuple[tuple[str, Any], ...]  # forward's, by name, each with its structure
    positional: int  # how many of those may be given by position
    returns: Any  # a structure

    def to_json(self) -> dict[str, Any]:
        ports = {side: [port.to_json() for port in getattr(self, side)] for side in ("inputs", "outputs")}
        return vars(self) | ports
