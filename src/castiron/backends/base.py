"""What the compiler asks of a kind of target. Plain numbers are in the Target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from castiron.ir.dtype import DType
from castiron.ir.graph import Node, Template
from castiron.ir.index import Index
from castiron.ir.kernel import Kernel
from castiron.ir.target import Target
from castiron.targets.binary import Binary, Store

if TYPE_CHECKING:
    from castiron.ir.attention import Scored
    from castiron.kernels.family import Family
    from castiron.options import Options
    from castiron.schedule.jobs import Job

# The passes that apply only to the nodes of targets that ask for them.
OptionalPass = Literal[
    "chunk_rows", "prepack_weights", "pad_channels", "lay_out_operands", "select_matmuls", "tile_statistics"
]
FEW_PARTS = 16  # the reader of a split reduction combines up to this many itself, which saves a launch; a guess


@dataclass(frozen=True)
class Backend(ABC):
    target: Target

    passes: ClassVar[frozenset[OptionalPass]]
    is_host: ClassVar[bool]  # its kernels are C functions of the calling process, which an export ships as source
    has_graphs: ClassVar[bool]  # its launches can be captured and replayed
    has_tensor_cores: ClassVar[bool]  # attention is much faster with 16-bit operands than with float32
    scans_in_float64: ClassVar[bool]  # PyTorch's own scans of floats on it go in order, in float64
    source_suffix: ClassVar[str]

    # The machine.

    @classmethod
    @abstractmethod
    def detect(cls, device: str) -> Target:
        """The target for a device of this machine. A SetupError says what to install."""

    @abstractmethod
    def can_run(self, compiled_for: Target) -> bool:
        """Whether this target runs the code of another of its kind."""

    # Scheduling.

    @abstractmethod
    def has_attention_kernel(self, node: Scored) -> bool: ...

    @abstractmethod
    def fused_attention_pays(self, dtypes: Set[DType], widths: Sequence[Index]) -> bool:
        """Whether it beats two matmuls and a softmax, given its operands' dtypes and its heads' widths."""

    @abstractmethod
    def row_parts(self, length: Index, rows: Index, strided: bool) -> Index:
        """Into how many parts to split each row of a reduction. Rows are `strided` if they lie side by side."""

    @abstractmethod
    def column_parts(self, length: Index, columns: Index, whole_rows: bool) -> Index:
        """Into how many blocks to split the `length` rows of a reduction down columns.

        Enough to fill the machine, while the partial results stay small beside the data. With `whole_rows`, the kernel
        may also reduce along the rows, so its tasks can't share out the columns.
        """

    def epilogue_parts(self, length: Index, template: Template) -> Index:
        """The same, where the reduction is in the epilogue of a template that has a `summed_width`."""
        return self.column_parts(length, template.summed_width, False)

    # Code generation.

    @abstractmethod
    def families(self) -> Mapping[type[Node], str]:
        """The kernel family for each class of node. The first entry that matches a member of a job counts.

        They are given as "module:class", so that a compile imports only those that it uses.
        """

    def family_of(self, job: Job, options: Options, sizes: Sequence[tuple[int, ...]] = ()) -> Family[Any]:
        """With `sizes`, for a multi-tensor launch of a generic job."""
        if sizes:
            from castiron.kernels.multi_tensor import MultiTensor

            return MultiTensor(job, self.target, options, sizes)
        matching = (x for kind, x in self.families().items() if any(isinstance(m.node, kind) for m in job.members))
        family: type[Family[Any]] = resolve_name(next(matching))
        return family(job, self.target, options)

    def needs_lowering(self, kernel: Kernel) -> bool:
        return False

    def lower(self, kernel: Kernel) -> Kernel:
        """The Kernel-to-Kernel passes that take a family's tile program to what the printer accepts."""
        return kernel

    @abstractmethod
    def print_kernel(self, kernel: Kernel) -> str:
        """A whole source file."""

    @abstractmethod
    def compile_kernels(self, kernels: Sequence[Kernel], store: Store | None) -> Sequence[Binary]:
        """A kernel that the toolchain refuses may be compiled in a simpler form, with a warning."""

    def compile_exactly(self, kernels: Sequence[Kernel], store: Store | None) -> Sequence[Binary]:
        """With no simpler forms, which the tuner would time under the original's name."""
        return self.compile_kernels(kernels, store)

    @abstractmethod
    def compile_edited(self, kernel: Kernel, source: str) -> Binary:
        """`source` is what `print_kernel` gave, after a user has changed it."""

    def export_kernels(self, kernels: Sequence[Kernel], store: Store | None) -> Sequence[Binary]:
        """What an export holds of each kernel."""
        return self.compile_kernels(kernels, store)

    # Autotuning.

    @abstractmethod
    def can_time(self, device: str) -> bool:
        """Whether the device is this very target. An export traces on the CPU, whatever its target is."""

    def release_memory(self) -> None:
        """Gives back what timing has left in the allocator's cache. Called before each tuning site, and at the end."""
        return

    @abstractmethod
    def time_rounds(self, device: str, run_round: Callable[[], None], rounds: int) -> list[float]:
        """The microseconds of each of several runs, after any warm-up."""
