"""Picks the kernel for an Attention, and its variants."""

from castiron.ir.attention import Attention
from castiron.ir.graph import Node
from castiron.ir.index import Index, estimate, product
from castiron.ir.program import Failure, Variant
from castiron.ir.target import Target
from castiron.kernels.attention.cpu import ManyRows
from castiron.kernels.attention.cpu_decoding import MOST_ROWS, FewRows
from castiron.kernels.attention.cpu_tiles import TileRows, suits_tiles
from castiron.kernels.attention.gpu import Flash, choose_tiles
from castiron.kernels.emitter import Emitter
from castiron.kernels.gpu_parts import fits_32_bits
from castiron.kernels.routine import Routine
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job


def build(job: Job, target: Target, name: str) -> Routine | None:
    node = next((member.node for member in job.members if isinstance(member.node, Attention)), None)
    if node is None:
        return None
    failures: list[tuple[Node, Failure]] = []
    if not target.is_gpu:
        emitter, rows = Emitter(job, Writer(), failures), product(node.shape[axis] for axis in node.row_axes)
        few = isinstance(rows, int) and rows <= MOST_ROWS and node.softmax and len(node.depths) == 1
        form = FewRows if few else TileRows if suits_tiles(node, target) else ManyRows
        kernel = emitter.writer.finish(name, form(node, emitter, target).write())
        return Routine(((Variant(kernel, kernel.sizes),),), tuple(failures))

    tiles = choose_tiles(node, target)
    narrow = fits_32_bits(job, node.numel, node.length, margin=1 << 30)
    fits = all(estimate(condition) >= 0 for condition in narrow)

    def variant(aligned: bool, wide: bool, when: tuple[Index, ...] = ()) -> Variant:
        emitter = Emitter(job, Writer(), failures, aligned, gpu=True)
        task = Flash(node, emitter, tiles, wide).write()
        kernel = emitter.writer.finish(name, task, wide=wide, warps=tiles.warps)
        return Variant(kernel, kernel.sizes, when, likely=aligned)

    usual = variant(True, False, narrow) if fits else variant(True, True)
    return Routine(((usual, variant(False, bool(narrow))),), tuple(failures))
