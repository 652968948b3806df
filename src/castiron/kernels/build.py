"""Picks the kernel family for a job."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from castiron.ir.attention import Attention
from castiron.ir.graph import Contract, Node
from castiron.ir.grouped import Grouped
from castiron.ir.jagged import LongSort, Search, Segments
from castiron.ir.target import Target
from castiron.kernels.attention import build as attention
from castiron.kernels.family import Family
from castiron.kernels.grouped import build as grouped
from castiron.kernels.jagged.family import CpuJagged, GpuJagged
from castiron.kernels.matmul import cpu, gpu_variants
from castiron.kernels.multi_tensor import MultiTensor
from castiron.kernels.routine import Routine
from castiron.kernels.rows.cpu_family import CpuRows
from castiron.kernels.rows.gpu_family import GpuRows
from castiron.kernels.sort.family import CpuLongSort, GpuLongSort
from castiron.options import Options
from castiron.schedule.jobs import Job


@dataclass(frozen=True)
class _Only:
    pass


class _Fixed(Family[_Only]):
    """A template that has one configuration."""

    name = "template"

    def configs(self) -> Iterable[_Only]:
        return [_Only()]

    def cost(self, config: _Only) -> float:
        return 0

    def build(self, config: _Only, name: str) -> Routine:
        given = self.job, self.target, name
        return (
            attention.build(*given)
            or grouped.build(*given)
            or (gpu_variants if self.target.is_gpu else cpu).build(*given)
        )


# By the kind of node, and then of target. The first entry that matches a member of the job counts.
_FAMILIES: dict[Any, dict[str, type[Family[Any]]]] = {
    Contract: {"cpu": _Fixed, "cuda": _Fixed},
    Attention: {"cpu": _Fixed, "cuda": _Fixed},
    Grouped: {"cpu": _Fixed, "cuda": _Fixed},
    LongSort: {"cpu": CpuLongSort, "cuda": GpuLongSort},
    Search | Segments: {"cpu": CpuJagged, "cuda": GpuJagged},
    Node: {"cpu": CpuRows, "cuda": GpuRows},
}


def family_of(job: Job, target: Target, options: Options, lengths: Sequence[int] = ()) -> Family[Any]:
    """With `lengths`, for a multi-tensor launch of a flat job."""
    if lengths:
        return MultiTensor(job, target, options, lengths)
    kind = next(kind for kind in _FAMILIES if any(isinstance(member.node, kind) for member in job.members))
    return _FAMILIES[kind][target.kind](job, target, options)
