"""Picks the kind of kernel for a job."""

from castiron.ir.graph import Contract
from castiron.ir.target import Target
from castiron.kernels import segments as jagged
from castiron.kernels.attention import build as attention
from castiron.kernels.grouped import build as grouped
from castiron.kernels.matmul import cpu as cpu_products
from castiron.kernels.matmul import gpu_variants
from castiron.kernels.routine import Routine
from castiron.kernels.rows.gpu import gpu_rows
from castiron.kernels.rows.kernel import Shared
from castiron.kernels.rows.row_groups import cpu_rows
from castiron.kernels.rows.scan_sort import SWEEPS
from castiron.options import Options
from castiron.schedule.jobs import Job


def build_routine(job: Job, target: Target, options: Options, name: str) -> Routine:
    if any(isinstance(member.node, Contract) for member in job.members):
        return gpu_variants.build(job, target, name) if target.is_gpu else cpu_products.build(job, target, name)
    for templates in (attention, grouped, jagged):
        if routine := templates.build(job, target, name):
            return routine
    shared = Shared(job, target, options.deterministic, name, SWEEPS)
    variants = gpu_rows(shared) if target.is_gpu else cpu_rows(shared)
    return Routine((variants,), tuple(shared.failures), tuple(shared.temporaries.values()))
