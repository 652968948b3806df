"""Accesses, masks, folds and loops as C, against the kernel interpreter."""

import ctypes
import itertools
import mmap

import pytest
import torch

from castiron.interpret.kernel import run_kernel
from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Symbol, Var, maximum, minimum
from castiron.ir.scalar import const
from castiron.targets.cpu.features import host_target
from castiron.targets.cpu.peephole import without_redundant_selects
from helpers.cpu_machines import MACHINES, Job, Machine, every_machine, torch_dtype

SIZE = Symbol("int")  # a name that C keeps for itself
TASK = Var("task", 3)


class Draft:
    """A kernel with one lane, whose size is 5. `keep` gives a register a place of its own in an output."""

    def __init__(self, lanes):
        self.lane, self.numbers = Var("lane", lanes), itertools.count()
        self.arguments, self.buffers, self.body, self.scratch = [], [], [], []

    def memory(self, dtype, values=None):
        values = torch.arange(256) * 7 % 5 if values is None else values
        self.buffers.append(values.to(torch_dtype(dtype)))
        self.arguments.append(ir.Argument(len(self.arguments), dtype))
        return self.arguments[-1]

    def register(self, dtype, wide=True):
        return ir.Register(next(self.numbers), dtype, (self.lane,) * wide)

    def add(self, kind, dtype, *fields, wide=True):
        self.body.append(kind(self.register(dtype, wide), *fields))
        return self.body[-1].result

    def keep(self, register):
        at = TASK * self.lane.extent + (self.lane if register.lanes else 0)
        self.body.append(ir.Write(self.memory(register.dtype), at, register))

    def job(self):
        parts = tuple(self.arguments), (SIZE,), TASK, (self.lane,), tuple(self.body), tuple(self.scratch)
        return Job(ir.Kernel("draft", *parts), self.buffers, (5,))


def check(machine, drafts):
    jobs = [draft.job() for draft in drafts]
    expected = [[buffer.clone() for buffer in job.buffers] for job in jobs]
    machine.run(jobs)
    for number, (job, buffers) in enumerate(zip(jobs, expected, strict=True)):
        code = run_kernel(job.kernel, buffers, job.sizes)
        assert job.status == (0 if code is None else 100 + code)
        for slot, (got, wanted) in enumerate(zip(job.buffers, buffers, strict=True)):
            assert got.tolist() == wanted.tolist(), f"buffer {slot} of kernel {number}"


def accesses(lanes, dtype):
    draft = Draft(lanes)
    lane, at = draft.lane, Var("at", 256)
    places = draft.add(ir.Read, DType.I64, draft.memory(DType.I64), lane)
    flag = draft.add(ir.Compute, DType.BOOL, "lt", (places, const(3, DType.I64)))
    draft.body.append(ir.Bind(at, places))
    source = draft.memory(dtype, torch.arange(256) * 11 % 7)
    masks = [ir.Mask(), ir.Mask((SIZE * TASK - 2 - lane, 1 - TASK % 2 * 2)), ir.Mask((SIZE - lane * lane,), flag)]
    for offset in (TASK + lane, 40 - lane, 2 * lane, SIZE * lane, (lane + TASK) // 3, at + TASK, TASK):
        for mask in masks[offset == TASK :]:
            value = draft.add(ir.Read, dtype, source, offset, mask)
            draft.keep(value)
            op = (None, "add", "max")[len(draft.body) // 3 % 3]
            atomic = bool(op) and offset == at + TASK
            draft.body.append(ir.Write(draft.memory(dtype), offset + 83 * TASK, value, mask, op, atomic))
    single = draft.add(ir.Read, dtype, source, TASK + 1, wide=False)
    wanted = draft.add(ir.Test, DType.BOOL, ir.Mask((1 - TASK,)), wide=False)
    draft.body.append(ir.Write(draft.memory(dtype), TASK, single, ir.Mask((TASK - 1,), wanted)))
    draft.body.append(ir.Write(draft.memory(dtype), lane + 17 * TASK, value, streaming=True))
    return draft


@every_machine
def test_reads_and_writes(machine):
    drafts = [accesses(machine.lanes, dtype) for dtype in (DType.F32, DType.I64, DType.BF16, DType.BOOL)]
    check(machine, [*drafts, accesses(machine.lanes // 2, DType.F64), accesses(machine.lanes // 2, DType.I8)])


def across_lanes(lanes, dtype):
    draft = Draft(lanes)
    source = draft.memory(dtype, torch.arange(256) * 13 % 17 % 4 - 1)
    rows = tuple(draft.add(ir.Read, dtype, source, draft.lane + 3 * row + TASK) for row in range(lanes))
    for op in ("max", "min") if dtype is DType.BOOL else ("add", "mul", "max", "min"):
        for running in (False, True):
            draft.keep(draft.add(ir.Fold, dtype, op, rows[0], draft.lane, running, wide=running))
    columns = tuple(draft.register(dtype) for _ in rows)
    draft.body.append(ir.Transpose(columns, rows))
    for column in columns:
        draft.keep(column)
    return draft


@every_machine
def test_folds_and_transposes(machine):
    dtypes = (DType.F32, DType.F64, DType.I8, DType.BOOL)
    check(machine, [across_lanes(lanes, dtype) for dtype in dtypes for lanes in (machine.lanes, machine.lanes // 2)])


@every_machine
def test_indices_loops_and_failures(machine):
    draft = Draft(machine.lanes)
    lane, step, alias = draft.lane, Var("for", SIZE), Var("for", 99)
    for index in (
        lane - SIZE,
        (lane - SIZE) // 3,
        TASK - 1 - (lane - SIZE) // 3,
        (lane - 9) % (SIZE - 8),
        (lane + 1) // (SIZE - 5),
        lane * 2**40 - 1,
        (lane * 7 + TASK) // SIZE % 3 - (lane + TASK * 9) // (SIZE + 1) % SIZE,
    ):
        draft.keep(draft.add(ir.Number, DType.I64, index))
        draft.keep(draft.add(ir.Test, DType.BOOL, ir.Mask((index,))))
    draft.keep(draft.add(ir.Number, DType.I32, minimum(lane, SIZE) - maximum(TASK, 1)))
    counter = draft.add(ir.Number, DType.I64, lane + 2 * TASK - 3)
    for label in (2, -1, 2**32 + 2, -(2**63), 2**63 - 1):
        for op, order in itertools.product(("eq", "ne", "lt", "le"), (1, -1)):
            draft.keep(draft.add(ir.Compute, DType.BOOL, op, (counter, const(label, DType.I64))[::order]))

    chosen, options = ir.Chosen(0, DType.I16), tuple(draft.memory(DType.I16, torch.arange(99) * n) for n in (1, 2, 3))
    draft.body.append(ir.Choose(chosen, options, 2 - TASK))
    draft.keep(draft.add(ir.Read, DType.I16, chosen, (lane * 5 + TASK) // SIZE % 3 + lane // 3 % SIZE))

    draft.scratch += [ir.Scratch(0, DType.I8, SIZE), ir.Scratch(1, DType.I64, SIZE + 32)]
    total = draft.add(ir.Declare, DType.I64, const(1, DType.I64))
    added, kept = draft.register(DType.I64), ir.Write(draft.scratch[1], alias, total)
    body = (ir.Compute(added, "add", (total, counter)), ir.If(ir.Mask((step - TASK,)), (ir.Assign(total, added),)))
    draft.body += [ir.For(step, 1, SIZE, body), ir.Bind(alias, lane + TASK), kept]
    draft.body.append(ir.Write(draft.scratch[0], 0, const(-1, DType.I8)))
    draft.keep(draft.add(ir.Read, DType.I64, draft.scratch[1], alias))
    draft.body += [ir.Fail(1, ir.Mask((lane - 4 * SIZE,))), ir.Barrier(), ir.Fail(2, ir.Mask((lane + TASK - SIZE,)))]
    check(machine, [draft])


@pytest.mark.parametrize(
    "machine", [*MACHINES, Machine("gcc", "x86-64-v3+vnni"), Machine("gcc", "x86-64-v4+vnni+bf16")], ids=str
)
def test_products_of_packed_words(machine):
    draft = Draft(machine.lanes)
    words = torch.randint(-(2**31), 2**31, (256,))
    halves = torch.randint(-9, 9, (512,)).bfloat16().view(torch.int32)
    for op, values, dtype in (("dot2", words, DType.I32), ("dot4", words, DType.I32), ("dot2_bf16", halves, DType.F32)):
        memory = draft.memory(DType.I32, values)
        a = draft.add(ir.Read, DType.I32, memory, TASK, wide=False)
        b = draft.add(ir.Read, DType.I32, memory, draft.lane + 16 * TASK)
        draft.keep(draft.add(ir.Compute, dtype, op, (a, b, const(7, dtype))))
    codes = draft.add(ir.Read, DType.I32, draft.memory(DType.I32, words), draft.lane + 16 * TASK)
    draft.keep(draft.add(ir.Compute, DType.I32, "e2m1_bits", (codes,)))
    check(machine, [draft])


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.U8, DType.F16], ids=str)
def test_nothing_past_the_end_is_touched(dtype):
    """The page after the buffer can't be read, so a stray access would end the process."""
    host = host_target()
    machine = Machine("gcc", host.arch)
    pages = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    draft = Draft(machine.lanes)
    lane, memory = draft.lane, draft.memory(dtype)
    draft.buffers[0] = values = pages[: mmap.PAGESIZE].view(torch_dtype(dtype))[-64:].copy_(torch.arange(64))
    draft.keep(draft.add(ir.Read, dtype, memory, 65 - 2 * machine.lanes + 2 * lane))
    for offset in (61 + lane, 59 + 2 * lane):
        mask = ir.Mask((63 - offset,))
        draft.body.append(ir.Write(memory, offset, draft.add(ir.Read, dtype, memory, offset, mask), mask))
    draft.keep(draft.add(ir.Read, dtype, memory, 64, ir.Mask((lane - 4 * SIZE,))))
    machine.run([draft.job()])
    assert values.tolist() == list(range(64))
    assert draft.buffers[1][machine.lanes - 1] == 63
    assert not draft.buffers[2][: machine.lanes].any()


def padding(lanes, dtype):
    """Selects around one masked read, and those among them that change nothing."""
    draft = Draft(lanes)
    row, column, other = TASK - 1, draft.lane + TASK - 2, 1 - TASK
    source = draft.memory(dtype, torch.arange(256) + 1)
    read = draft.add(ir.Read, dtype, source, draft.lane + TASK, ir.Mask((row, column)))
    in_row, in_column, elsewhere = (draft.add(ir.Test, DType.BOOL, ir.Mask((x,))) for x in (row, column, other))
    flagged = draft.add(ir.Test, DType.BOOL, ir.Mask((row,), elsewhere))
    inside, narrower = (draft.add(ir.Compute, DType.BOOL, "and", (in_row, x)) for x in (in_column, elsewhere))
    zero, minus_zero, one = (draft.add(ir.Compute, dtype, "cast", (const(x, DType.F32),)) for x in (0, -0.0, 1))
    wide = draft.add(ir.Compute, DType.F64, "cast", (read,))

    def select(*operands):
        draft.keep(result := draft.add(ir.Compute, operands[1].dtype, "select", operands))
        return result

    idle = {
        select(inside, read, zero),
        select(inside, wide, const(0, DType.F64)),
        rows := select(in_row, read, zero),
        select(in_column, rows, zero),
    }
    for test in (elsewhere, narrower, flagged):
        select(test, read, zero)
    for operands in ((read, minus_zero), (read, one), (zero, read), (wide, const(-0.0, DType.F64))):
        select(inside, *operands)
    return draft, idle


@every_machine
def test_a_select_is_dropped_only_where_a_masked_read_has_made_it(machine):
    cases = [padding(4, dtype) for dtype in (DType.F32, DType.BF16)]
    for draft, idle in cases:
        assert {x.result for x in without_redundant_selects(draft.body) if x not in draft.body} == idle
    check(machine, [draft for draft, _ in cases])


@every_machine
def test_copies_of_a_body_share_registers_but_not_their_masks(machine):
    drafts = []
    for masked_first in (True, False):
        draft = Draft(4)
        source, inside = draft.memory(DType.F32, torch.arange(256) + 1), ir.Mask((draft.lane - 2,))
        read, test, result = (draft.register(dtype) for dtype in (DType.F32, DType.BOOL, DType.F32))
        masked = (ir.Read(read, source, draft.lane, inside),)
        whole = (ir.Read(read, source, draft.lane),)
        constant = (ir.Declare(read, const(7, DType.F32)),)
        for start in (masked, whole, constant) if masked_first else (whole, constant, masked):
            select = ir.Compute(result, "select", (test, read, const(0, DType.F32)))
            write = ir.Write(draft.memory(DType.F32), TASK * 4 + draft.lane, result)
            draft.body.append(ir.If(ir.Mask((SIZE,)), (*start, ir.Test(test, inside), select, write)))
        drafts.append(draft)
    check(machine, drafts)
