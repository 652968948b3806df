"""Kernel: the tile IR, which says how one group is computed. The same form is printed as C and as Triton.

A kernel's body runs once for each value of `task`, in any order or at once. Some variables are *lanes*: a statement
that mentions a lane acts for all its values together, so a register is a tile with one dimension for each of its lanes.
On a GPU a task is a thread block, and the extents of lanes are powers of two. The C printer takes one lane, the SIMD
vector; kernels/lowering/ turns a CPU kernel with others into that form.

Registers and variables are visible from their definition to the end of the block that holds it.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Symbol, Var
from castiron.ir.scalar import Const


@dataclass(frozen=True)
class Register:
    number: int
    dtype: DType
    lanes: tuple[Var, ...] = ()  # in the order of `Kernel.lanes`

    def __hash__(self) -> int:
        return self.number

    def __repr__(self) -> str:
        return f"v{self.number}"


Value: TypeAlias = Register | Const


@dataclass(frozen=True)
class Argument:
    """Memory that the launch provides. Two may be the same memory, so loads and stores keep their order."""

    slot: int  # which of the launch's buffers
    dtype: DType
    aligned: bool = False  # the kernel may only be run if the address is a multiple of 16

    def __repr__(self) -> str:
        return f"b{self.slot}"


class Words(Argument):
    """A buffer that is only read, seen as a wider type than its own. It need not be aligned to that."""

    def __repr__(self) -> str:
        return f"w{self.slot}"


@dataclass(frozen=True)
class Scratch:
    """CPU only: memory that is private to a task, starts on a cache line, and holds anything at first."""

    number: int
    dtype: DType
    size: Index  # in elements; depends on sizes alone

    def __repr__(self) -> str:
        return f"t{self.number}"


@dataclass(frozen=True)
class Chosen:
    """The argument that a Choose picked."""

    number: int
    dtype: DType

    def __repr__(self) -> str:
        return f"p{self.number}"


Memory: TypeAlias = Argument | Scratch | Chosen


@dataclass(frozen=True)
class Mask:
    """True where every bound is at least zero and the flag, if there is one, is set."""

    bounds: tuple[Index, ...] = ()
    flag: Register | None = None

    def __bool__(self) -> bool:
        return bool(self.bounds) or self.flag is not None


@dataclass(frozen=True)
class Compute:
    """An operation of `scalar.OPERATIONS`, or another that `result_dtype` knows. Operands broadcast to its lanes."""

    result: Register
    op: str
    operands: tuple[Value, ...]


@dataclass(frozen=True)
class Number:
    """An index as an integer, of the result's dtype. It is exact even in a kernel that isn't `wide`."""

    result: Register
    index: Index


@dataclass(frozen=True)
class Test:
    """A mask as a bool."""

    result: Register
    mask: Mask


@dataclass(frozen=True)
class Bind:
    """Names an index, or an integer register, as a variable. It has the lanes of its value, and is below its extent."""

    var: Var
    value: Index | Register


@dataclass(frozen=True)
class Choose:
    """`result` is options[index] from here on. The index has no lanes, and is in range."""

    result: Chosen
    options: tuple[Argument, ...]
    index: Index


@dataclass(frozen=True)
class Read:
    """Zero where the mask is false, and memory isn't touched there. The result has the lanes of offset and mask."""

    result: Register
    memory: Memory
    offset: Index
    mask: Mask = Mask()
    reuse: bool | None = None  # a hint for caches: will this be read again soon?


@dataclass(frozen=True)
class Write:
    """Stores, or with `op` ("add", "mul", "max", "min") combines with what is there, for each lane of offset and mask.

    The value has no other lanes. Lanes that hit one address all take effect, in order on a CPU. On a GPU they may only
    collide if the write is `atomic`, which also makes it safe among tasks, or if it doesn't matter which wins.
    """

    memory: Memory
    offset: Index
    value: Value
    mask: Mask = Mask()
    op: str | None = None
    atomic: bool = False
    streaming: bool = False  # a hint: nothing will read this while it could still be in a cache


@dataclass(frozen=True, kw_only=True)
class FetchAdd(Write):
    """GPU only: an atomic addition of integers. Where the mask is true, `result` is what each lane found there."""

    result: Register
    op: str = "add"
    atomic: bool = True


@dataclass(frozen=True)
class Prefetch:
    """CPU only: a hint that this will be read soon. The offset may be out of range.

    One with lanes belongs to the next Dot, which issues it in the K loop of each micro-kernel.
    """

    memory: Memory
    offset: Index
    far: bool = False  # only into L2, which can have more misses in flight than L1


@dataclass(frozen=True)
class Declare:
    """Starts a register that Assign may change. The value broadcasts to its lanes."""

    result: Register
    value: Value


@dataclass(frozen=True)
class Stage(Declare):
    """A CPU copies the tile to scratch here, with its lanes in order. With no value it holds anything at first."""

    value: Value | None  # type: ignore[assignment]


@dataclass(frozen=True)
class Limit:
    """CPU only: until the next Limit of the lane or the block's end, statements act on `count` values from `start`.

    Assign and Dot may spoil the values that follow those, unless `count` is a multiple of the vectors that they use.
    """

    lane: Var
    start: Index
    count: Index
    most: Index  # a bound on the count that depends on sizes alone
    unroll: int = 1  # it divides the count; a loop writes out so many values, which can then share reads


@dataclass(frozen=True)
class Assign:
    register: Register
    value: Value


@dataclass(frozen=True)
class Fold:
    """Combines along a lane by "add", "mul", "max" or "min". A `running` fold keeps the lane: an inclusive scan.

    That may also be by "logaddexp".
    """

    result: Register
    op: str
    value: Register
    lane: Var
    running: bool = False


@dataclass(frozen=True)
class Transpose:
    """CPU only: lane j of results[i] is lane i of values[j]. There are as many of each as the lane's extent."""

    results: tuple[Register, ...]
    values: tuple[Register, ...]


@dataclass(frozen=True)
class Matrix:
    """Element i, j is at offset + i * pitch + j. The offset has no lanes."""

    memory: Scratch
    offset: Index
    pitch: int


AMX_ROWS = 32  # of an AmxDot: two AMX tiles
AMX_K = 16  # words in a row of an AMX tile


@dataclass(frozen=True)
class AmxDot:
    """For a CPU with AMX: `sums` becomes left times right, plus what it held if the mask `adds` is true.

    Operands are words, of two bfloat16 if the sums are float32 and of four int8 if they are int32. `k` counts the
    words of a sum, and is rounded up to a multiple of AMX_K.
    """

    sums: Matrix
    left: Matrix
    right: Matrix
    k: Index
    columns: int  # AMX_ROWS, or half as many
    adds: Mask


@dataclass(frozen=True)
class Deinterleave:
    """results[j] has the lane `part` in place of `lane`, and at i it is the value at i * len(results) + j."""

    results: tuple[Register, ...]
    value: Register
    lane: Var
    part: Var
    in_runs: bool = False  # it is the value at j * part.extent + i instead


@dataclass(frozen=True)
class MicroKernel:
    """How a CPU computes a Dot: the tile of results whose accumulators stay in registers during the K loop.

    The columns are the later of the result's lanes. Vectors run along them, or along K if that lane comes later still.
    Whole vectors of columns are read, so their lane's extent is a multiple of `columns`.
    """

    rows: int
    columns: int
    unroll: int = 1  # a hint for the C compiler
    columns_outer: bool = False  # the loop order: each panel of columns meets all the rows before the next is read
    last_columns: int = 0  # a narrower micro-kernel, for a last panel of up to so many columns
    amx: bool = False


@dataclass(frozen=True)
class Dot:
    """A tile matmul: `total` plus the sum along `lane`, its K, of left * right. Each has that lane and one other."""

    result: Register
    left: Register
    right: Register
    total: Register
    lane: Var
    exact: bool = True  # false allows TF32 for float32 operands
    # The rest is for CPUs.
    micro: MicroKernel | None = None
    packed: tuple[DType, DType] | None = None  # the operands are int32 words, each with several terms of these dtypes
    accumulates: Mask = Mask()  # where it is false, `total` counts as zero; it has no lanes


@dataclass(frozen=True)
class For:
    """Runs the body for var = start, start + 1, ... below stop. The limits have no lanes."""

    var: Var
    start: Index
    stop: Index
    body: tuple[Statement, ...]
    stages: int = 1  # a hint: a GPU's software-pipeline stages, or a CPU's unroll factor


@dataclass(frozen=True)
class If:
    mask: Mask  # has no lanes
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class Fail:
    """Reports the launch's error number `code` if the mask is true in any lane. The kernel carries on."""

    code: int
    mask: Mask


@dataclass(frozen=True)
class Barrier:
    """Orders a task's reads and writes among its own threads. It does nothing on a CPU."""


Statement: TypeAlias = (
    Compute
    | Number
    | Test
    | Bind
    | Choose
    | Read
    | Write
    | Prefetch
    | Declare
    | Limit
    | Assign
    | Fold
    | Transpose
    | AmxDot
    | Deinterleave
    | Dot
    | For
    | If
    | Fail
    | Barrier
)


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str  # a C identifier, for people; two kernels may share one
    arguments: tuple[Argument, ...]
    sizes: tuple[Symbol, ...]  # int64 parameters: every symbol that the kernel mentions
    task: Var  # its extent is the number of tasks, which may be zero
    lanes: tuple[Var, ...]  # the last one is the one that runs along memory
    body: tuple[Statement, ...]
    scratch: tuple[Scratch, ...] = ()
    wide: bool = True  # false promises that offsets and bounds fit in 32 bits wherever they matter
    warps: int = 4
    vector: Var | None = None  # CPU: the SIMD lane, in a kernel whose other lanes are yet to be lowered
    uses_pdl: bool = True  # programmatic dependent launch: its blocks may start before the previous kernel ends


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, those inside loops and conditions too."""
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)


def can_fail(kernel: Kernel) -> bool:
    return any(isinstance(statement, Fail) for statement in statements(kernel.body))


def without_fails(body: Iterable[Statement], codes: Container[int]) -> tuple[Statement, ...]:
    kept = (x for x in body if not (isinstance(x, Fail) and x.code in codes))
    return tuple(replace(x, body=without_fails(x.body, codes)) if isinstance(x, For | If) else x for x in kept)
