"""A roofline model for kernels that do no matmul, and a count of their arithmetic."""

import math
from collections.abc import Iterable

from castiron.ir.graph import Computed, Node
from castiron.ir.scalar import OPERATIONS, Apply, Load, walk
from castiron.ir.target import Target

# The model only ranks the configurations of one job. These are estimates, and nothing has been fitted.
_TASK_INSTRUCTIONS = 50  # for a task or a warp to find its place
BASE_REGISTERS = 24  # of a GPU's thread, for addresses and counters


def work(nodes: Iterable[Computed], members: Iterable[Node] = ()) -> int:
    """Roughly the additions that one point of these nodes costs, not counting other members."""
    pending, total = list(nodes), 0
    seen = {*pending, *members}
    while pending:
        for part in walk(*pending.pop().scalars):
            if isinstance(part, Apply):
                total += OPERATIONS[part.op].cost if part.op in OPERATIONS else 1
            elif isinstance(part, Load) and isinstance(part.node, Computed) and part.node not in seen:
                seen.add(part.node)
                pending.append(part.node)
    return total


def kernel_time(
    target: Target, tasks: float, traffic: float, instructions: float, misses: float, warps: int = 1, held: float = 0
) -> float:
    """Microseconds for tasks that between them move `traffic` bytes and issue so many SIMD or warp instructions.

    Each waits for `misses` loads, one after another. On a GPU it has `warps`, and each thread keeps `held` values.
    """
    tasks, resident = max(tasks, 1), 1
    if target.is_simt:
        registers = BASE_REGISTERS + held
        traffic *= max(registers / target.thread_registers, 1)  # spills
        fitting = int(target.sm_registers / (min(registers, target.thread_registers) * target.warp_size * warps))
        resident = max(min(target.sm_warps // warps, fitting, target.sm_blocks), 1)
    each = math.ceil(tasks / target.processors)
    issuing = (instructions / tasks + _TASK_INSTRUCTIONS * warps) / target.issue_rate
    busy = each * math.hypot(traffic / tasks / target.memory_rate, issuing)
    return target.launch_time + math.hypot(busy, math.ceil(each / resident) * misses * target.memory_latency)
