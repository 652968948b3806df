"""The tensors that a library holds between runs, and the safetensors file of those that are in state_dict."""

import json
import zlib
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from castiron.compat.exported import identity
from castiron.errors import CastironError
from castiron.exporting.signature import DTYPES, MAX_RANK, dtype_name
from castiron.interpret.memory import byte_span


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta and tensor.layout == torch.strided


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + byte_span(tensor)


@dataclass(eq=False)
class Weight:
    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)  # in state_dict; with none, it is embedded in the library
    is_state: bool = False
    label: str = "a constant"  # for messages

    @cached_property
    def data(self) -> memoryview:
        plain = self.tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy().data

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.data)


class Weights:
    """One list for all entry points. Tensors are the same weight if they are the same memory, or have one name."""

    def __init__(self) -> None:
        self.all: list[Weight] = []
        self._by_memory: dict[object, int] = {}
        self._by_name: dict[str, int] = {}

    def add(self, tensor: torch.Tensor, name: str | None, is_stored: bool) -> int:
        if not _is_plain(tensor):
            raise CastironError(f"castiron can't export {name or 'a constant'}, which is not a plain tensor with data.")
        if is_stored and (dtype_name(tensor) not in DTYPES or tensor.dim() > MAX_RANK):
            raise CastironError(f"castiron can't store the weight {name}, of {tensor.dtype} and rank {tensor.dim()}.")
        memory = identity(tensor)
        number = self._by_memory.get(memory)
        if name in self._by_name and self._by_name[name] != number:
            number, given = self._by_name[name], Weight(tensor)
            known = self.all[number]
            if (known.tensor.dtype, known.tensor.shape) != (tensor.dtype, tensor.shape) or known.data != given.data:
                raise CastironError(f"Two entry points have different tensors called {name}. They must share weights.")
        elif number is None:
            number = self._by_memory[memory] = len(self.all)
            self.all.append(Weight(tensor, label=name or Weight.label))
        if name is not None:
            self._by_name[name] = number
            if is_stored and name not in self.all[number].names:
                self.all[number].names.append(name)
        return number

    def named(self, name: str) -> torch.Tensor:
        return self.all[self._by_name[name]].tensor

    def stored_around(self, tensor: torch.Tensor, names: Container[str]) -> str | None:
        """Which of these weights of state_dict shares memory with a tensor that is none of them."""
        if not _is_plain(tensor) or (
            identity(tensor) in self._by_memory and self.all[self._by_memory[identity(tensor)]].names
        ):
            return None
        start, stop = _span(tensor)
        for weight in self.all if tensor.numel() else ():
            if weight.names and weight.tensor.device == tensor.device:
                first, last = _span(weight.tensor)
                if start < last and first < stop:
                    return next((name for name in weight.names if name in names), weight.names[0])
        return None

    def check_state(self) -> None:
        """Each weight gets memory of its own, so a write to one would not show in a view of it."""
        spans = {weight: _span(weight.tensor) for weight in self.all if weight.tensor.numel()}
        for state, (start, stop) in ((weight, span) for weight, span in spans.items() if weight.is_state):
            for other, (other_start, other_stop) in spans.items():
                if other is not state and start < other_stop and other_start < stop:
                    raise CastironError(
                        f"The model writes to {state.label}, which shares memory with {other.label}. Make them one "
                        "buffer, and take views of it in forward."
                    )

    def add_bytes(self, data: bytes) -> int:
        if data not in self._by_memory:
            self._by_memory[data] = len(self.all)
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
            self.all.append(Weight(tensor))
        return self._by_memory[data]

    def write(self, path: Path) -> None:
        """Like safetensors' own save_model, it notes each further name of a tied weight in the metadata."""
        stored = sorted((w for w in self.all if w.names), key=lambda weight: -weight.tensor.element_size())  # aligned
        metadata = {"format": "pt"}
        header: dict[str, object] = {"__metadata__": metadata}
        offset = 0
        for weight in stored:
            name, *others = weight.names
            metadata |= {f"castiron.crc32.{name}": f"{weight.checksum:08x}", **dict.fromkeys(others, name)}
            dtype, offsets = DTYPES[dtype_name(weight.tensor)][1], [offset, offset := offset + len(weight.data)]
            header[name] = {"dtype": dtype, "shape": list(weight.tensor.shape), "data_offsets": offsets}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with path.open("wb") as file:
            file.writelines([len(text).to_bytes(8, "little"), text, *(weight.data for weight in stored)])
