"""Picks the kernel family for a job."""

from collections.abc import Sequence
from typing import Any

from castiron.ir.attention import Attention
from castiron.ir.graph import Contract, Node
from castiron.ir.grouped import Grouped
from castiron.ir.jagged import LongSort, Search, Segments
from castiron.ir.target import Target
from castiron.kernels.attention.family import CpuAttention, GpuAttention
from castiron.kernels.family import Family
from castiron.kernels.grouped.cpu import CpuGrouped
from castiron.kernels.grouped.gpu import GpuGrouped
from castiron.kernels.jagged.family import CpuJagged, GpuJagged
from castiron.kernels.matmul.cpu import CpuMatmul
from castiron.kernels.matmul.gpu import GpuMatmul
from castiron.kernels.multi_tensor import MultiTensor
from castiron.kernels.rows.cpu_family import CpuRows
from castiron.kernels.rows.gpu_family import GpuRows
from castiron.kernels.sort.family import CpuLongSort, GpuLongSort
from castiron.options import Options
from castiron.schedule.jobs import Job

# By the kind of node, and then of target. The first entry that matches a member of the job counts.
_FAMILIES: dict[Any, dict[str, type[Family[Any]]]] = {
    Contract: {"cpu": CpuMatmul, "cuda": GpuMatmul},
    Attention: {"cpu": CpuAttention, "cuda": GpuAttention},
    Grouped: {"cpu": CpuGrouped, "cuda": GpuGrouped},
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
