"""What the variants of a kernel may each assume, and what they share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from castiron.ir.graph import Node
from castiron.ir.index import Atom, Index, Symbol, estimate, interval
from castiron.ir.layout import span
from castiron.ir.program import Failure
from castiron.schedule.jobs import Job, Slot


@dataclass
class Shared:
    """Among all the kernels of one Routine."""

    job: Job
    name: str
    simt: bool  # a task is many threads, so colliding updates must be atomic
    failures: list[tuple[Node, Failure]] = field(default_factory=list)
    temporaries: dict[object, Slot] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    when: tuple[Index, ...] = ()  # each is at least zero
    likely: bool = True
    aligned: bool = False
    wide: bool = True  # it counts in 64 bits
    multiples: Mapping[Symbol, int] = field(default_factory=dict)  # sizes, each with a factor that `when` checks

    @property
    def quotients(self) -> dict[Symbol, Symbol]:
        each = self.multiples.items()
        return {x: Symbol(f"{x.name}_{n}", min(x.low or 0, 1), None, estimate(x) // n) for x, n in each}

    @property
    def scaled(self) -> dict[Atom, Index]:
        """Writing a size as 8*n shows its factor to the index algebra and to Triton alike."""
        return {size: quotient * self.multiples[size] for size, quotient in self.quotients.items()}


def gpu_cases(job: Job, *counts: Index, margin: int = 1 << 20) -> tuple[Case, Case]:
    """The usual case, which is aligned, and the general one.

    They count in 32 bits if the buffers and `counts` fit, with a `margin` for tiles that hang over the end.
    """
    most, sizes = 2**31 - margin, dict.fromkeys([*(span(slot.shape, slot.strides) for slot in job.slots), *counts])
    narrow = tuple(most - size for size in sizes if interval(size)[1] > most)
    wide = any(estimate(condition) < 0 for condition in narrow)
    return Case(() if wide else narrow, aligned=True, wide=wide), Case(likely=False, wide=bool(narrow))
