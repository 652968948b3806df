"""Picks the kernels for a Grouped product."""

from castiron.ir.grouped import Grouped
from castiron.ir.target import Target
from castiron.kernels.grouped import cpu, gpu_variants
from castiron.kernels.routine import Routine
from castiron.schedule.jobs import Job


def build(job: Job, target: Target, name: str) -> Routine | None:
    node = next((member.node for member in job.members if isinstance(member.node, Grouped)), None)
    if node is None:
        return None
    return (gpu_variants.build if target.is_gpu else cpu.build)(job, node, target, name)
