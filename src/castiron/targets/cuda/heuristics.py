"""The scheduler's thresholds for NVIDIA GPUs."""

from castiron.ir.target import Heuristics

HEURISTICS = Heuristics(
    recomputed_work=32,  # a guess at what a launch is worth
    summed_work=48,  # about what an SM does while a few bytes for each element arrive
    recomputes_per_task=True,
    inlined_query_rows=16,  # the fewest rows of a tensor-core tile, so one thread block reads them, once
    # Guesses at the least work for a thread block, and at the blocks that keep an SM busy.
    sort_chunk=1024,
    sort_tasks=8,
    scan_chunk=4096,
    kv_chunk=64,
    kv_tasks=2,
    kv_combines_per_channel=True,
    largest_in_workspace=1 << 20,  # the size up to which PyTorch's caching allocator uses its pool of small blocks
    tuning_margin=0.98,  # a guess at the noise of CUDA events
)
