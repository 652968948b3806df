"""What the results of a split reduction's first step come to."""

import torch
from torch import Tensor

from castiron.interpret.operations import fold
from castiron.ir.partial import Moments, Partial


def finished(node: Partial, parts: Tensor) -> Tensor:
    """For Moments, the sums and then the sums of squares about the means."""
    if not isinstance(node, Moments):
        return fold(node.op, parts, 0)[0]
    counts, sums, squares = parts.chunk(3)
    gaps = sums / counts.clamp(min=1) - sums.sum(0) / counts.sum(0)
    return torch.stack([sums.sum(0), (squares + counts * gaps * gaps).sum(0)])
