"""What the plan for a matmul depends on: its sizes, the layouts of its operands, and its epilogue."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from castiron.backends import wants
from castiron.ir.convolution import Convolution, Depthwise
from castiron.ir.graph import Constant, Contract, Graph, Input, Map, Node, Reduce
from castiron.ir.index import estimate, product, terms_of
from castiron.ir.layout import Shape, stride_order
from castiron.ir.scalar import OPERATIONS, Apply, Guard, Holds, Load, Scalar, walk
from castiron.ir.target import Target
from castiron.kernels.matmul.contraction import memory_steps, sort_axes
from castiron.kernels.matmul.gpu_costs import Problem
from castiron.kernels.matmul.operands import dot_dtype, operands_of
from castiron.options import Options
from castiron.passes.matmul.library import is_plain, library_epilogue
from castiron.passes.matmul.library_8bit import is_int8_matmul, scaled_epilogue
from castiron.passes.matmul.library_convolution import is_result, suits_library
from castiron.schedule.inlining import size_in_bytes
from castiron.schedule.layouts import preferred_strides

_LONGEST_EPILOGUE = 24  # nodes, and as many for a prologue; it only bounds the time of this analysis
_USUAL_BATCH = 32  # a symbolic batch is planned for as at least this, since small tiles lose most at large sizes


@dataclass(frozen=True)
class MatmulInfo:
    node: Contract
    target: Target
    problem: Problem
    has_dot: bool
    has_library: bool
    library_result: Node | None  # the reader, such as a bias or a cast, that a library would compute in the same call
    epilogue: tuple[Map, ...]  # the Maps that a generated kernel would compute too
    saved_bytes: int  # what those would move in a kernel of their own, after a library call
    layout: str  # for each operand, "k" if K is contiguous in memory, and else "-"
    functions: tuple[str, ...]  # users' candidates
    order: tuple[int, ...]  # of the result's dimensions in memory
    has_8bit_library: bool = False  # for int8 or fp8. The model knows nothing of its speed, so only timing picks it.
    more: tuple[Node, ...] = ()  # reductions down its columns, and the Maps that only they and the epilogue read
    named_for: Problem | None = None  # a convolution's, as a plain matmul: that is how a choices file knows it
    partner: "MatmulInfo | None" = None  # the other half of a dual matmul, which `problem` and `epilogue` include

    @property
    def members(self) -> tuple["MatmulInfo", ...]:
        return (self, self.partner) if self.partner else (self,)

    @property
    def name(self) -> str:
        """Equal for matmuls that can share a choice. It is part of the format of the choices file."""
        problem = self.problem if self.partner else self.named_for or self.problem
        sizes = "x".join(map(str, (problem.batch, problem.m, problem.n, problem.k)))
        notes = {
            f"epilogue={problem.epilogue_ops}": True,
            f"expands={problem.expansion:.1f}": problem.expansion > 1,
            f"grain={problem.n_multiple}": problem.n_multiple < problem.n,
            f"sums={self.problem.column_sums}": self.problem.column_sums > 0,
            "paired": problem.paired,
            "inexact": not problem.exact,
            "unaligned": not problem.aligned,
            f"moves={problem.result_bytes:g}": problem.result_bytes != 2,
            "composite": not is_plain(self.node) and not isinstance(self.node, Convolution),
            _window(self.node): isinstance(self.node, Convolution),
        }
        return " ".join([self.target.arch, problem.dtype.label, sizes, self.layout, *filter(notes.get, notes)])


def _window(node: Contract) -> str:
    if not isinstance(node, Convolution):
        return ""
    fields = {"filter": node.taps, "stride": node.strides, "dilation": node.dilations}
    text = " ".join(f"{name}={'x'.join(map(str, numbers))}" for name, numbers in fields.items())
    return text if node.computes == "output" else f"{text} {node.computes}"


def readers_in(graph: Graph) -> dict[Node, list[Node | None]]:
    """None stands for the graph's caller."""
    readers: dict[Node, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for source in node.sources:
            readers[source].append(node)
    for node in (*(output.node for output in graph.outputs), *(value for _, value in graph.writes)):
        readers[node].append(None)
    return readers


def _is_elementwise(reader: Node | None, source: Node) -> bool:
    if not isinstance(reader, Map) or reader.is_view or reader.numel != source.numel:
        return False
    loads = [part for part in walk(reader.body) if isinstance(part, Load) and part.node is source]
    return len(loads) == 1 and not loads[0].children


def epilogue_of(node: Node, readers: Mapping[Node, Sequence[Node | None]]) -> tuple[Map, ...]:
    chain = [node]
    for source in chain:
        found = (reader for reader in readers[source] if reader not in chain and _is_elementwise(reader, source))
        chain += [reader for reader in found if reader is not None][: _LONGEST_EPILOGUE - len(chain)]
    return tuple(reader for reader in chain if isinstance(reader, Map))


def _without_later_work(node: Node, chain: Sequence[Map], numbers: Mapping[Node, int]) -> tuple[Map, ...]:
    """Drops what must wait for a kernel that comes after the node, as a norm does for its statistics."""

    @functools.cache
    def waits(source: Node) -> bool:
        if numbers[source] <= numbers[node] or not source.sources:
            return False
        return not isinstance(source, Map) or any(map(waits, source.sources))

    return tuple(member for member in chain if not waits(member))


def _saved_bytes(
    node: Contract, last: Node, chain: Sequence[Map], readers: Mapping[Node, Sequence[Node | None]]
) -> int:
    """`last` is what the library would store."""
    rest = [member for member in chain if member is not last]
    if not rest or any(isinstance(reader, Reduce) for member in rest for reader in readers[member]):
        return 0  # a reduction that follows takes the Maps into its own kernel
    return size_in_bytes(last) * (1 + all(reader in rest for reader in readers[last]))


def epilogue_ops(chain: Sequence[Map]) -> int:
    """Operations for each result. What is the same down a column counts a quarter, as a thread has several rows."""
    quarters = 0
    for member in chain:
        for part in (part for part in walk(member.body) if isinstance(part, Apply)):
            whole = any(isinstance(x, Load) and x.node.numel == member.numel for x in walk(part))
            quarters += (OPERATIONS[part.op].cost if part.op in OPERATIONS else 1) * (4 if whole else 1)
    return quarters // 4


def result_bytes(nodes: Sequence[Node], chain: Sequence[Map], readers: Mapping[Node, Sequence[Node | None]]) -> int:
    """What a generated kernel reads and writes at each place of its result, beside the operands."""
    inside = {*nodes, *chain}
    read = {x for member in chain for x in member.sources if x not in inside and x.numel == nodes[0].numel}
    narrowest = min(x.dtype.size for x in inside)  # a later kernel would rather widen a value again than read it wide
    stored = [
        x for x in inside if not inside.issuperset(readers[x]) and (x.dtype.size == narrowest or None in readers[x])
    ]
    return max(sum(x.dtype.size for x in stored), narrowest) + sum(x.dtype.size for x in read)


def _window_reuse(node: Contract) -> float:
    """How often a convolution's windows take each element of the image."""
    if not isinstance(node, Convolution):
        return 1
    each = zip(map(estimate, node.taps), node.strides, strict=True)
    return math.prod(
        taps * stride if node.computes == "input gradient" else max(taps / stride, 1) for taps, stride in each
    )


def _with_convolution(
    matmul: MatmulInfo, readers: Mapping[Node, Sequence[Node | None]], numbers: Mapping[Node, int]
) -> MatmulInfo:
    """Statistics of its channels can be a part of its epilogue, where a library call would need a pass for them."""
    node, problem, chain = matmul.node, matmul.problem, _without_later_work(matmul.node, matmul.epilogue, numbers)
    assert isinstance(node, Convolution)
    inside = {node, *chain}
    reductions = dict.fromkeys(x for member in (node, *chain) for x in readers[member] if isinstance(x, Reduce))
    can_sum = problem.batch == 1 and node.computes != "weight gradient"
    sums = tuple(x for x in reductions if can_sum and x.numel == problem.n and product(x.space) == node.numel)
    more: list[Node] = list(sums)
    for member in itertools.chain(chain, more):
        known = {*inside, *more}
        more += [x for x in member.sources if isinstance(x, Map) and x not in known and known.issuperset(readers[x])]
    read = {x for member in (*chain, *more) for x in member.sources if x.numel == node.numel} - {*inside, *more}
    size, last = node.left.dtype.size, matmul.library_result or node
    # A later kernel would rather widen a value again than read it wide.
    stored: list[Node] = [x for x in chain if x.dtype.size <= size and not {*inside, *more}.issuperset(readers[x])]
    stored = stored or [last]
    moved = sum(x.dtype.size for x in read) + size * len(stored)
    # That pass reads the library's result, and moves all else that the epilogue would.
    again = moved + size * (last not in stored) - size * (len(reductions) > len(sums))
    saved = estimate(node.numel) * again if sums or inside - {node, last} else 0
    idle = math.prod(node.strides) if node.computes == "input gradient" else 1
    channels = estimate(node.shape[2] if node.computes == "weight gradient" else node.extents[-1])
    problem = replace(problem, convolution=node.computes, idle=idle, channels=max(channels, 1))
    problem = replace(problem, column_sums=len(sums), result_bytes=moved, epilogue_ops=epilogue_ops(chain))
    if not isinstance(images := node.shape[0], int) and (times := _USUAL_BATCH // max(estimate(images), 1)) > 1:
        problem, saved = replace(problem, m=problem.m * times), saved * times
    return replace(
        matmul, problem=problem, epilogue=chain, saved_bytes=saved, more=tuple(more), named_for=matmul.problem
    )


def _library_ending(node: Contract, readers: Sequence[Node | None]) -> Node | None:
    (first, *others) = readers
    if first is None or others:
        return None
    return (
        first if (is_result(node, first) if isinstance(node, Convolution) else library_epilogue(node, first)) else None
    )


def _expansion(scalar: Scalar, count: int) -> float:
    """How many times larger an operand of `count` elements is than the weights that its prologue makes it from."""
    pending = [part.node for part in walk(scalar) if isinstance(part, Load)]
    for node in pending:
        pending += [source for source in node.sources if source not in pending and isinstance(node, Map)]
        if len(pending) > _LONGEST_EPILOGUE or not isinstance(node, Map | Input | Constant):
            return 1
    weights = [node for node in pending if not isinstance(node, Map)]
    if all(node.dtype.size >= scalar.dtype.size for node in weights if node.dtype.is_float) and all(
        node.dtype.is_float or node.dtype is scalar.dtype for node in weights
    ):
        return 1
    return max(count * scalar.dtype.size / max(sum(map(size_in_bytes, weights)), 1), 1)


def _n_multiple(operand: Scalar) -> int:
    """What divides the widths of horizontally fused weights, so that no tile straddles two."""
    ends = [1 << 30]
    while isinstance(operand, Guard) and isinstance(operand.condition, Holds):
        ends.append(terms_of(operand.condition.index).get((), 0) + 1)
        operand = operand.otherwise
    return math.gcd(*ends) if math.gcd(*ends) >= 64 else ends[0]


def _is_aligned(scalar: Scalar, node: Contract, strides: Mapping[Node, Shape]) -> bool:
    """For 16-byte loads. Those of 8 bytes serve the few channels of an image well enough."""
    steps, width = memory_steps(scalar, node.space, strides), 8 if isinstance(node, Convolution) else 16
    runs = [estimate(size) if step == 1 else step for step, size in zip(steps, node.space, strict=True)]
    return 1 in steps and all(run * scalar.dtype.size % width == 0 for run in runs)


def _with_8bit_library(matmul: MatmulInfo, readers: Sequence[Node | None]) -> MatmulInfo:
    if "fp8" in matmul.target.features and len(readers) == 1 and scaled_epilogue(matmul.node, readers[0]):
        return replace(matmul, has_8bit_library=True, library_result=readers[0])
    return replace(matmul, has_8bit_library=is_int8_matmul(matmul.node))


def matmuls_in(graph: Graph, options: Options, targets: Mapping[str, Target]) -> Iterator[MatmulInfo]:
    """One for each Contract on a GPU."""
    nodes = [node for node in graph.nodes if isinstance(node, Contract) and not isinstance(node, Depthwise)]
    nodes = [node for node in nodes if wants("select_matmuls", targets[node.device])]
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    readers, strides = (readers_in(graph), preferred_strides(graph)) if nodes else ({}, {})
    for node in nodes:
        operands = operands_of(node, in_job=False)
        left, right = (operand.core for operand in operands)
        dtype = dot_dtype(left.dtype, right.dtype, node.dtype)
        batch, m, n, k = map(estimate, sort_axes(node).sizes)
        exact = getattr(node, "exact", node.left.dtype.size < 4 or not options.tf32_matmul)
        chain = epilogue_of(node, readers)
        problem = Problem(
            batch,
            m,
            n,
            k,
            dtype or node.dtype,
            exact,
            aligned=all(_is_aligned(core, node, strides) for core in (left, right))
            and (n < 64 or n * left.dtype.size % 16 == 0 or getattr(node, "computes", "") == "weight gradient"),
            expansion=min(_expansion(right, batch * n * k), 4),
            n_multiple=_n_multiple(right),
            is_matrix=batch == 1
            and not isinstance(right, Guard)
            and sum(extent != 1 for extent in node.extents) == 1
            and not any(x.bounds or x.scale is not None for x in operands),
            epilogue_ops=epilogue_ops(chain),
            result_bytes=result_bytes([node], chain, readers),
            window_reuse=_window_reuse(node),
        )
        plain = options.libraries and is_plain(node)
        has_library = plain or (options.libraries and isinstance(node, Convolution) and suits_library(node))
        last = _library_ending(node, readers[node]) if has_library else None
        saved = _saved_bytes(node, last or node, chain, readers)
        layout = "".join("-k"[1 in memory_steps(x, node.space, strides)[len(node.shape) :]] for x in (left, right))
        functions = options.matmul_candidates if plain and (last or node).dtype is node.left.dtype else ()
        target, order = targets[node.device], stride_order(strides[node])
        matmul = MatmulInfo(
            node, target, problem, dtype is not None, has_library, last, chain, saved, layout, functions, order
        )
        matmul = _with_convolution(matmul, readers, numbers) if isinstance(node, Convolution) else matmul
        yield _with_8bit_library(matmul, readers[node]) if options.libraries else matmul
