"""What a convolution's plan depends on beyond a matmul's: its windows, and sums in its epilogue."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from castiron.ir.convolution import Convolution
from castiron.ir.graph import Contract, Node
from castiron.ir.index import estimate
from castiron.passes.matmul.info import MatmulInfo
from castiron.passes.matmul.reductions import with_reductions

_USUAL_BATCH = 32  # a symbolic batch is planned for as at least this, since small tiles lose most at large sizes


def window_reuse(node: Contract) -> float:
    """How often a convolution's windows take each element of the image."""
    if not isinstance(node, Convolution):
        return 1
    each = zip(map(estimate, node.taps), node.strides, strict=True)
    return math.prod(
        taps * stride if node.computes == "input gradient" else max(taps / stride, 1) for taps, stride in each
    )


def with_convolution(
    matmul: MatmulInfo, readers: Mapping[Node, Sequence[Node | None]], numbers: Mapping[Node, int]
) -> MatmulInfo:
    node, plain = matmul.node, matmul.problem
    assert isinstance(node, Convolution)
    matmul = with_reductions(
        matmul, readers, numbers, lambda _: plain.batch == 1 and node.computes != "weight gradient"
    )
    idle = math.prod(node.strides) if node.computes == "input gradient" else 1
    channels = estimate(node.shape[2] if node.computes == "weight gradient" else node.extents[-1])
    problem = replace(matmul.problem, convolution=node.computes, idle=idle, channels=max(channels, 1))
    if not isinstance(images := node.shape[0], int) and (times := _USUAL_BATCH // max(estimate(images), 1)) > 1:
        return replace(matmul, problem=replace(problem, m=problem.m * times), saved_bytes=matmul.saved_bytes * times)
    return replace(matmul, problem=problem)
