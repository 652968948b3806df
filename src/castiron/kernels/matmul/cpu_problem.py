"""What a CPU's kernel needs to know about a Contract: how its operands lie in memory, and what arithmetic fits."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from castiron.ir.builder import bind_axes
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Input
from castiron.ir.index import Index, Var, ceildiv, coefficient, estimate, exact_quotient, leaves, substitute
from castiron.ir.layout import Shape, axes, offset
from castiron.ir.scalar import Apply, Load, Scalar, walk
from castiron.ir.target import Target
from castiron.kernels.matmul.contraction import Contraction, inlined, memory_steps, plain_memory, sort_axes, variables
from castiron.schedule.members import Member

_WIDEST_PANEL = 64  # four vectors of AVX-512, as in the widest micro-kernel


@dataclass(frozen=True)
class Side:
    """One operand. `var` counts its rows or columns."""

    scalar: Scalar
    var: Var
    contiguous: Literal["k", "across"] | None
    source: tuple[Input, Index] | None = None  # memory worth prefetching, and the offset over the logical variables
    step: int | None = None  # if it is a plain load, about how far apart its elements are along K
    even: bool = False  # its elements are equally far apart along all of K
    panel: int | None = None  # if it is stored in whole panels already, their width
    words: tuple[Input, Index] | None = None  # if it can be read a word at a time, from where, and its first word


@dataclass(frozen=True)
class Problem:
    """Narrow operands are multiplied several to a word. `term_of` says which."""

    contraction: Contraction
    batch: Var
    left: Side
    right: Side
    inner: Var  # the side along which the result is contiguous
    term: Var  # counts along K
    packed: DType | None  # of the terms in a word, if it has several
    dtype: DType  # of the arithmetic within one block of K
    longest: int  # how deep such a block may be
    run: int  # K goes by in runs of this length, each of them contiguous in a convolution's image
    lanes: int

    @property
    def per_word(self) -> int:
        return 4 // self.packed.size if self.packed else 1

    def sides(self, swap: bool) -> tuple[Side, Side]:
        """The rows and the columns."""
        return (self.right, self.left) if swap else (self.left, self.right)

    @property
    def k_words(self) -> Index:
        return ceildiv(self.term.extent, self.per_word)

    def term_of(self, word: Index, part: int) -> Index:
        """Neighbours share a word if memory has them so. Or else terms far apart do, so that each part is one load."""
        return word * self.per_word + part if self.left.words or self.right.words else word + part * self.k_words

    @property
    def word_dtype(self) -> DType:
        return self.dtype if self.per_word == 1 else DType.I32

    @property
    def outer(self) -> Var:
        return self.left.var if self.inner == self.right.var else self.right.var

    @property
    def position(self) -> Shape:
        return self.contraction.position(self.batch, self.left.var, self.right.var, self.term)

    @property
    def sum_dtype(self) -> DType:
        """The type in which blocks of K are added up."""
        result = self.contraction.node.dtype
        return result if result.is_integer and self.dtype.is_float else self.dtype


def describe(member: Member, target: Target) -> Problem:
    node = member.node
    assert isinstance(node, Contract)
    # K is ordered for the operand that has further to go, such as the image of a convolution.
    steps = max((memory_steps(scalar, node.space) for scalar in node.scalars), key=lambda found: sum(map(abs, found)))
    contraction = sort_axes(node, member.order, steps)
    batch, m, n, term = (Var(name, size) for name, size in zip("bmnk", contraction.sizes, strict=True))
    position = contraction.position(batch, m, n, term)
    left = _side(contraction, node.left, contraction.rows, m, term, position, target)
    right = _side(contraction, node.right, contraction.columns, n, term, position, target)
    last = next((axis for axis in reversed(member.order) if axis in contraction.rows + contraction.columns), None)

    dtype, longest = DType.I32 if node.dtype is DType.BOOL else node.dtype.widened, 1 << 13
    packed = None
    narrow = {_narrowest(inlined(scalar)) for scalar in node.scalars}
    if node.dtype is DType.I32 and narrow <= {DType.I8, DType.U8}:
        if "avx2" in target.features:
            packed = DType.I8 if "vnni" in target.features and narrow == {DType.I8} else DType.I16
        else:  # floats multiply faster than int32, and their sums are exact below 2**24
            dtype, longest = DType.F32, 256
    elif node.dtype is DType.F32 and {node.left.dtype, node.right.dtype} == {DType.BF16} and "bf16" in target.features:
        packed = DType.BF16
    per_word = 4 // packed.size if packed else 1
    if per_word > 1 or dtype is not node.dtype:
        left, right = (replace(side, step=None, panel=None) for side in (left, right))
    if per_word > 1:
        worded = [_in_words(side, contraction, position, term, per_word) for side in (left, right)]
        if all(side.words or side.contiguous != "k" for side in worded):
            left, right = worded
    lanes = target.vector_bytes // max(dtype.size, 4)
    run = _run_length(contraction, steps, lanes) if per_word == 1 else lanes
    inner = m if last in contraction.rows else n
    return Problem(contraction, batch, left, right, inner, term, packed, dtype, longest, run, lanes)


def _in_words(side: Side, contraction: Contraction, position: Shape, term: Var, per_word: int) -> Side:
    if not (found := plain_memory(side.scalar, contraction.node.space, position)):
        return side
    memory, start = found[0], found[1] - term
    first = exact_quotient(start, per_word)
    if memory.dtype.size * per_word != 4 or term.extent % per_word != 0 or term in leaves(start) or first is None:
        return side
    # Bytes are worth packing, since the columns are made unsigned on the way.
    return replace(side, words=(memory, first), step=1 if per_word == 2 else None)


def _run_length(contraction: Contraction, steps: list[int], lanes: int) -> int:
    length, joined = 1, 0
    for axis in reversed(contraction.summed):
        extent = contraction.node.space[axis]
        if length >= lanes or not isinstance(extent, int) or (joined and steps[axis] != length):
            break
        length, joined = length * extent, joined + 1
    if joined == len(contraction.summed) or length < 3:
        return lanes
    if length % lanes:
        return length if length <= 256 else lanes
    return max(size for size in range(lanes, 129, lanes) if length % size == 0)


def _narrowest(value: Scalar) -> DType:
    """A dtype that holds an integer's value."""
    while isinstance(value, Apply) and value.op == "cast" and value.dtype.is_signed:
        if value.operands[0].dtype.size >= value.dtype.size:
            break
        value = value.operands[0]
    return value.dtype


def _side(
    contraction: Contraction, scalar: Scalar, own: tuple[int, ...], var: Var, term: Var, position: Shape, target: Target
) -> Side:
    node = contraction.node
    steps = [abs(step) for step in memory_steps(scalar, node.space)]
    down = steps[contraction.summed[-1]] if contraction.summed else math.inf
    across = bool(own) and steps[own[-1]] == 1 and down != 1
    side = Side(scalar, var, "across" if across else "k" if down <= 1 else None)

    whole = inlined(scalar)
    loads = [(part, part.node) for part in walk(whole) if isinstance(part, Load) and isinstance(part.node, Input)]
    if not loads:
        return side
    load, memory = max(loads, key=lambda found: estimate(found[1].numel))
    values = bind_axes(node.space, position)
    at = [substitute(index, values) for index in load.indices]
    start = offset(at, memory.strides)
    is_large = estimate(memory.numel) * memory.dtype.size > target.l1_bytes
    side = replace(side, even=coefficient(start, term) is not None)
    if is_large and side.even and not load.children:
        side = replace(side, source=(memory, start))

    # An index from data is fine if it stays the same along K, as an expert's number does.
    summed = axes(node.space)[len(node.shape) :]
    steady = all(variables(child).isdisjoint(summed) for child in load.children)
    step = coefficient(start, term) if load is whole and load.dtype is node.dtype and steady else None
    if step is None:
        return side
    in_panels = (
        isinstance(step, int)
        and 1 < step <= _WIDEST_PANEL
        and not load.children
        and (at[-1], memory.shape[-1], memory.strides[-1]) == (var % step, step, 1)
        and all(index == var // step for index in at[:-1] if var in leaves(index))
    )
    return replace(side, step=abs(estimate(step)), panel=estimate(step) if in_panels else None)
