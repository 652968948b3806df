"""What a Call can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias


@dataclass(frozen=True)
class Host:
    """An operator that PyTorch runs.

    `function(*operands, *sizes)` returns a sequence: the result tensors, with exactly the strides that their nodes
    state, then the integers that the call defines. It can be pickled, and equal functions compare equal.
    """

    name: str
    kind: Literal["fallback", "library", "custom", "collective", "transfer"]
    function: Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Region:
    """Control flow. The bodies are Graphs in a Graph and Programs in a Program, and never write their inputs.

    A "branch" runs bodies[0] if the first size is not zero, and else bodies[1]. A "loop" runs bodies[1] while the one
    integer that bodies[0] returns is not zero; the results of each round are the first operands of the next. Either
    way a body takes the call's operands and then its sizes, and returns whole outputs of its own.

    "checks" is a branch that only checks a program's inputs ahead of its kernels.
    """

    kind: Literal["branch", "loop", "checks"]
    bodies: tuple[Any, Any]

    @property
    def name(self) -> str:
        return self.kind


Operator: TypeAlias = Host | Region
