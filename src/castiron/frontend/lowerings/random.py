"""The two operators that random numbers are made from: a seed, and the Philox-2x32-10 function of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from castiron.frontend.context import Context
from castiron.frontend.registry import lowers
from castiron.frontend.values import Value
from castiron.ir.dtype import DType
from castiron.ir.index import Index, floordiv
from castiron.ir.layout import Shape, dense_strides, offset
from castiron.ir.operators import Host
from castiron.ir.scalar import Scalar, apply, position

# The constants of Salmon and others' "Parallel random numbers: as easy as 1, 2, 3", as int32.
_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193 - 2**32, 0x9E3779B9 - 2**32, 10


def philox(key: Any, low: Any, high: Any, upper_product: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Two random words for a key and a counter of two words. All are int32, as Scalars or as tensors."""
    for _ in range(_ROUNDS):
        low, high, key = upper_product(low) ^ key ^ high, low * _MULTIPLIER, key + _KEY_STEP
    return low, high


@dataclass(frozen=True)
class _Seed:
    device: str

    def __call__(self) -> tuple[torch.Tensor]:
        return (torch.randint(-(2**63), 2**63 - 1, (), dtype=torch.int64, device=self.device),)


def _words_in_pytorch(seed: torch.Tensor, stream: int, size: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    def upper_product(x: torch.Tensor) -> torch.Tensor:
        return ((x.long() & 0xFFFFFFFF) * (_MULTIPLIER + 2**32) >> 32).int()

    count = torch.arange(math.prod(size), device=seed.device).view(size)
    return philox(seed.int() + stream, count.int(), ((seed >> 32) + (count >> 32)).int(), upper_product)


_LIBRARY = torch.library.Library("castiron", "FRAGMENT")
_LIBRARY.define("seed(Device device) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
_LIBRARY.define("random_words(Tensor seed, int stream, SymInt[] size) -> (Tensor, Tensor)")
_LIBRARY.impl("seed", lambda device: _Seed(device)()[0], "CompositeExplicitAutograd")
_LIBRARY.impl("random_words", _words_in_pytorch, "CompositeExplicitAutograd")
SEED, WORDS = torch.ops.castiron.seed.default, torch.ops.castiron.random_words.default


@torch.library.register_fake(SEED, lib=_LIBRARY)
def _fake_seed(device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


@torch.library.register_fake(WORDS, lib=_LIBRARY)
def _fake_words(seed: torch.Tensor, stream: int, size: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    return seed.new_empty(size, dtype=torch.int32), seed.new_empty(size, dtype=torch.int32)


@lowers(SEED)
def seed(ctx: Context, device: torch.device) -> Value:
    """PyTorch draws it on the device, so it follows `manual_seed` and changes at each replay of a CUDA graph."""
    return ctx.call(Host("castiron.seed", "custom", _Seed(ctx.device)), [], [ctx.out], pure=False)[0]


@lowers(WORDS)
def random_words(ctx: Context, seed: Value, stream: int, size: Sequence[Index]) -> list[Value]:
    def words(at: Shape) -> tuple[Scalar, Scalar]:
        count = offset(at, dense_strides(size))
        high = (apply("shr", seed[()], 32) + position(floordiv(count, 2**32))).to(DType.I32)
        key = seed[()].to(DType.I32) + stream
        return philox(key, position(count).to(DType.I32), high, lambda x: apply("mulhi", x, _MULTIPLIER))

    return [ctx.map(size, lambda at: words(at)[0]), ctx.map(size, lambda at: words(at)[1])]
