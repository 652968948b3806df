"""What the runtime needs from its caller to replay parts of a Program as CUDA graphs."""

from dataclasses import dataclass
from typing import Protocol

import torch

from castiron.ir.index import Index


@dataclass(frozen=True)
class Piece:
    """The steps from `start` up to `stop`. They only queue work on one GPU, and release all that they allocate.

    Every other buffer that they use is `pinned` if a library sees its address, and a graph is kept for each set of
    those addresses. The rest are `movable`: only our kernels use them, so the graph can be given new addresses.
    """

    start: int
    stop: int
    device: str
    pinned: tuple[int, ...]
    movable: tuple[int, ...]
    kept: int  # the most graphs to keep
    patience: int  # how many new sets of addresses in a row, with no replay, before `Capturer.moved` is called
    size: Index = 0
    allowed: tuple[int, ...] = ()  # if there are any, graphs are only for these values of `size`


class Capturer(Protocol):
    def begin(self, gpu: int, stream: int) -> int:
        """Switches PyTorch to a graph pool and a side stream. Returns that stream, or 0 to postpone."""

    def end(self, size: int, error: BaseException | None, function: int) -> None:
        """Undoes `begin`. `function` is the number of the last host function that was called, or -1."""

    def moved(self, piece: int, pinned: int, tensor: torch.Tensor) -> None:
        """Reports that this pinned buffer's address keeps changing between calls."""
