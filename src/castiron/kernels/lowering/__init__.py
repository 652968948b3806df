"""Kernel-to-Kernel passes that take a CPU's tile program down to one SIMD lane, which the C printer needs."""

from castiron.ir.kernel import Kernel
from castiron.kernels.lowering.vectorize import vectorize
from castiron.kernels.lowering.words import pack_operands


def lower_tiles(kernel: Kernel) -> Kernel:
    return vectorize(pack_operands(kernel))
