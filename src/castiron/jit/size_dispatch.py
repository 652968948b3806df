"""Dispatches a call to the code specialised for its size, if that is one of `compile_sizes`, or else to the general
code.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from castiron.compat.aot_wrapper import Boxed
from castiron.ir.graph import Binding
from castiron.options import Options

T = TypeVar("T")


@dataclass(frozen=True)
class SizeDispatch(Generic[T]):
    binding: Binding  # where a call's size is found
    codes: Mapping[int, T]

    def dispatch(self, load: Callable[[T], Boxed], general: Boxed) -> Boxed:
        runs, binding = {size: load(code) for size, code in self.codes.items()}, self.binding
        argument, dim, is_number = binding.argument, binding.dim, binding.kind == "value"

        def run(args: list[Any]) -> Sequence[Any]:
            return runs.get(args[argument] if is_number else args[argument].size(dim), general)(args)

        return run


def options_for(options: Options, symbol: str, size: int) -> Options:
    is_captured = options.cuda_graphs and size in (options.capture_sizes or (size,))
    mode = "max-autotune" if is_captured else "max-autotune-no-cudagraphs"
    return replace(options, mode=mode, capture_sizes=(), compile_sizes=(), known_sizes=((symbol, size),))
