"""The code for one Job."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from castiron.ir.graph import Node
from castiron.ir.kernel import Kernel
from castiron.ir.program import Failure, Variant
from castiron.schedule.jobs import Slot


@dataclass(frozen=True)
class Routine:
    launches: tuple[tuple[Variant, ...], ...]  # in order, each with its variants
    failures: tuple[tuple[Node, Failure], ...] = ()  # by code: the job's node at fault, and what to say
    temporaries: tuple[Slot, ...] = ()  # more slots, numbered after the job's, that last through all the launches

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(variant.kernel for variants in self.launches for variant in variants)

    def map_kernels(self, change: Callable[[Kernel], Kernel]) -> "Routine":
        launches = (tuple(replace(x, kernel=change(x.kernel)) for x in variants) for variants in self.launches)
        return replace(self, launches=tuple(launches))
