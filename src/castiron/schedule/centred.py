"""Sums of exp(x - a) and of (x - a)^2 along a row, where `a` is the same all along it.

They seem to need `a` first, which is usually the row's largest value or its mean. But both follow from statistics of x
alone. That gives the online softmax and a one-pass variance, however the user wrote them.
"""

from dataclasses import dataclass
from typing import Literal

from castiron.ir.builder import in_place_of
from castiron.ir.graph import Map, Node, Reduce
from castiron.ir.index import Atom, Index, Var
from castiron.ir.layout import axes
from castiron.ir.scalar import Apply, Load, Scalar, rewrite, walk


@dataclass(frozen=True)
class Centred:
    """A Reduce that adds up a function of `value - centre`. Both are written over its axes."""

    function: Literal["exp", "square"]
    value: Scalar
    centre: Scalar


def _opened(scalar: Scalar) -> Scalar:
    while isinstance(scalar, Load) and isinstance(scalar.node, Map) and not scalar.children:
        scalar = in_place_of(scalar, scalar.node.body)
    return scalar


def centred_sum(node: Node) -> Centred | None:
    if not isinstance(node, Reduce) or node.op != "add" or not node.dtype.is_float:
        return None
    top = _opened(node.body)
    if not isinstance(top, Apply) or not (top.op == "exp" or (top.op == "mul" and len(set(top.operands)) == 1)):
        return None
    inner = _opened(top.operands[0])
    if not isinstance(inner, Apply) or inner.op != "sub":
        return None
    value, centre = inner.operands
    first_column: dict[Atom, Index] = {axis: 0 for axis in axes(node.space)[len(node.shape) :] if isinstance(axis, Var)}
    is_same = rewrite(centre, first_column) == centre
    return Centred("exp" if top.op == "exp" else "square", value, centre) if is_same else None


def statistics_in_centre(node: Reduce) -> list[Reduce]:
    """The reductions of the same rows from which the node's centre comes, if it has one."""
    centred = centred_sum(node)
    sources = [part.node for part in walk(centred.centre) if isinstance(part, Load)] if centred else []
    for source in sources:
        sources += [each for each in source.sources if each not in sources] if isinstance(source, Map) else []
    return [x for x in sources if isinstance(x, Reduce) and (x.shape, x.extents) == (node.shape, node.extents)]
