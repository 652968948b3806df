"""Which tiles a ragged matmul gets. On sm_90 that is a measured rule, by the mean size of a group."""

from dataclasses import replace

from castiron.ir.index import estimate
from castiron.ir.matmul import MatmulConfig
from castiron.ir.ragged import Ragged, RaggedM
from castiron.ir.target import Target
from castiron.kernels.matmul.gpu_costs import Problem, best_tiling

FEW_ROWS, SOME_ROWS = 12, 48  # in a group; up to there, the time is that of reading its matrix
_SHORT_K = 192  # in a group; up to there, an epilogue takes so long that it had better run beside another K loop
_LEAST_TMA_BYTES = 128 << 10  # TMA may touch so much of a matrix that it is told is that large, as ragged windows are

_FEW, _SOME = MatmulConfig(16, 64, 128, 4, 4), MatmulConfig(64, 128, 64, 4, 4)
_PING_PONG, _LOW_PING_PONG = MatmulConfig(128, 128, 64, 4, 6, 1, 2), MatmulConfig(64, 256, 64, 4, 5, 1, 2)
_COOPERATIVE = MatmulConfig(128, 256, 64, 8, 4, 1, 1)


def problem_of(node: Ragged, length: int) -> Problem:
    """As if the groups were of equal sizes."""
    groups, m, n, k = map(estimate, node.sizes)
    size = max(-(-length // groups), 1)
    if isinstance(node, RaggedM):
        return Problem(max(min(groups, length), 1), size, n, k, node.left.dtype, paired=node.pairing is not None)
    return Problem(groups, m, n, size, node.left.dtype)


def length_limits(node: Ragged) -> tuple[int, int]:
    """The lengths of the ragged dimension after which the tiles change."""
    groups, m, n, _ = map(estimate, node.sizes)
    if isinstance(node, RaggedM):
        return FEW_ROWS * groups, SOME_ROWS * groups
    without_tma = _LEAST_TMA_BYTES // node.left.dtype.size // min(m, n)
    return without_tma, max(without_tma + 1, _SHORT_K * groups)


def is_specialised(node: Ragged, length: int, target: Target) -> bool:
    """Whether it should be warp-specialised. The epilogue of that can't take columns apart."""
    if isinstance(node, RaggedM):
        return "wgmma" in target.features and length > length_limits(node)[1] and node.pairing != "interleaved"
    return "wgmma" in target.features and length > length_limits(node)[0]


def tilings_for(node: Ragged, length: int, target: Target) -> list[MatmulConfig]:
    """The default comes first."""
    (short, long), is_rows = length_limits(node), isinstance(node, RaggedM)
    problem = problem_of(node, length)
    # A group may be far larger than the mean, so K never shortens the pipeline.
    modelled = best_tiling(problem if is_rows else replace(problem, k=max(problem.k, _SHORT_K)), target)
    if "wgmma" not in target.features or (not is_rows and length <= short):
        return [modelled]
    if length <= long and is_rows:
        return [_FEW, _SOME, modelled] if length <= short else [_SOME, _FEW, modelled]
    if not is_specialised(node, length, target):
        return [unspecialised(_COOPERATIVE), modelled]
    specialised = [_PING_PONG, _COOPERATIVE] if length <= long else [_COOPERATIVE, _PING_PONG]
    return [*specialised, _LOW_PING_PONG, unspecialised(_COOPERATIVE), modelled]


def unspecialised(config: MatmulConfig) -> MatmulConfig:
    """With tiles of the same height."""
    return replace(config, consumers=0, stages=4)
