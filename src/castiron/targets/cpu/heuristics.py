"""The scheduler's thresholds for CPUs."""

from castiron.ir.target import Heuristics

HEURISTICS = Heuristics(
    recomputed_work=8,  # a guess; a launch is cheap
    summed_work=12,  # a guess
    recomputes_per_task=False,
    inlined_query_rows=0,
    # Guesses at the least work that outweighs a fork and join.
    sort_chunk=2048,
    sort_tasks=1,
    scan_chunk=8192,
    kv_chunk=512,
    kv_tasks=1,
    kv_combines_per_channel=False,
    largest_in_workspace=32 << 20,  # a guess, set high since each fresh allocation costs page faults
    tuning_margin=0.95,  # a guess at the noise of a wall clock
)
