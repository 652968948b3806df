"""What the plan for a matmul depends on: its sizes, the layouts of its operands, and its epilogue."""

from dataclasses import dataclass

from castiron.ir.convolution import Convolution
from castiron.ir.graph import Contract, Map, Node
from castiron.ir.target import Target
from castiron.kernels.matmul.gpu_costs import Problem
from castiron.passes.matmul.library import is_plain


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
    has_8bit_library: bool = False  # for int8 or fp8
    more: tuple[Node, ...] = ()  # reductions down its columns, and the Maps that only they and the epilogue read
    named_for: Problem | None = None  # as first estimated: that is how a choices file knows it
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
            f"sums={self.problem.column_sums}": self.problem.column_sums > 0 and isinstance(self.node, Convolution),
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
