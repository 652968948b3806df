"""Choices of tiles on a GPU that attention's kernels share, or that passes need before there is a kernel."""

from castiron.ir.attention import MODIFIED, Attention, Scored, with_scores
from castiron.ir.attention_gradient import KEY, QUERY, AttentionGradient
from castiron.ir.attention_mask import as_formula, is_square, key_range, mask_of
from castiron.ir.index import Index, Var, estimate, interval
from castiron.ir.scalar import OPERATIONS, Apply, Load, position, walk
from castiron.ir.target import Target
from castiron.kernels.gpu_parts import power_of_two

_BLOCKS_PER_SM = 8  # two rounds of as many as are resident, in which short blocks fill the gaps that long ones leave
_PLAIN_WORK = 20  # for a pair in the backward, as `OPERATIONS` counts: an exponential and four others
_ATOMICS = 8  # such operations take as long as five matmuls with atomics lose to seven without, at 64 channels


def covering(size: Index) -> int:
    """The extent of a GPU's lane that holds all of `size`, and that a Dot accepts."""
    return max(16, power_of_two(interval(size)[1]))


def task_order(node: Scored, task: Var, heads: Index, count: Index, target: Target) -> tuple[Index, Index]:
    """A task's head, and its rank among the head's `count` tiles. Those of one head run together, to share L2.

    Under a causal mask the tiles differ in length, so the longest of a whole band of heads go first.
    """
    start, stop, _ = key_range(node.visible, node.step_axis, node.steps)
    has_start, has_stop = (
        node.start != position(0) or start != 0,
        node.stop != position(node.steps) or stop != node.steps,
    )
    if has_start == has_stop:
        return task // count, task % count
    wanted = -(-_BLOCKS_PER_SM * target.processors // max(estimate(count), 1))
    band = next((n for n in range(wanted, heads) if heads % n == 0), heads) if isinstance(heads, int) else heads
    return task // (band * count) * band + task % band, task // band % count


def gradient_tile(node: AttentionGradient, target: Target) -> tuple[int, int]:
    """Keys for a thread block, whose gradients stay in its registers, and queries in a step."""
    widest = max(map(covering, node.channels))
    if node.value.dtype.size > 2:  # without tensor cores, larger tiles spill
        return (32 if widest <= 64 else 16), 16
    if "wgmma" not in target.features:
        return (64 if widest <= 128 else 32), (64 if widest <= 64 else 32)
    return (64, 64) if widest <= 64 else (128, 32) if widest <= 128 else (64, 32)


def accumulates_queries(node: AttentionGradient, target: Target) -> bool:
    """Whether atomic sums of the queries' gradient are quicker than a kernel that scores the pairs again for it.

    On Hopper they are only where a pair takes much work, as with a soft cap, and wider heads need more.
    """
    query, key = node.pair_axes[QUERY], node.pair_axes[KEY]
    score = mask_of(as_formula(node.score, query, key), key, node.pairs[KEY], lambda _: False).plain
    parts = list(walk(with_scores(as_formula(node.term, query, key), {MODIFIED: score})))
    work = sum(OPERATIONS[x.op].cost for x in parts if isinstance(x, Apply) and x.op in OPERATIONS)
    work += _ATOMICS // 2 * sum(isinstance(x, Load) and x.dtype.is_float and is_square(x, query, key) for x in parts)
    return work - _PLAIN_WORK > _ATOMICS * (max(*map(covering, node.channels), 64) // 64) ** 2


def keeps_both_gradients(node: AttentionGradient) -> bool:
    """Whether a warpgroup has the registers for its keys' gradient and its values' at once."""
    return node.value.dtype.size > 2 or sum(map(covering, node.channels)) <= 256


def wants_two_warpgroups(node: Attention, target: Target) -> bool:
    """Where operands are so wide that shared memory holds only one block's, that block has twice the rows."""
    return "wgmma" in target.features and node.value.dtype.size == 2 and sum(map(covering, node.channels)) > 256


def mask_tile(node: Attention | AttentionGradient, target: Target) -> tuple[int, int] | None:
    """The rows and steps by which a mask is summarised. A CPU, and a few rows, use ranges."""
    if not target.is_simt:
        return None
    if isinstance(node, AttentionGradient):
        return gradient_tile(node, target)
    if estimate(node.shape[-2]) <= 64:
        return None
    if wants_two_warpgroups(node, target):
        return 128, 64 if sum(map(covering, node.channels)) <= 512 else 32
    is_wide = sum(map(covering, node.channels)) * 64 * 4 > target.shared_bytes
    return (32, 16 if is_wide else 32) if node.value.dtype.size > 2 else (64, 32 if is_wide else 64)
