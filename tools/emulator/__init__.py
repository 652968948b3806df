"""Runs what Triton makes of a kernel, with no GPU: its PTX, on an emulator.

docs/internals/testing.md says what that can show.
"""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

from castiron.errors import InternalError
from castiron.interpret import program
from castiron.interpret.kernel import run_kernel
from castiron.interpret.memory import byte_span
from castiron.ir.index import evaluate
from castiron.ir.kernel import can_fail
from castiron.ir.verify.kernel import written_arguments
from castiron.targets.cuda import assembler
from castiron.targets.cuda.toolchain import job_for

from .decode import Decoded
from .opcodes import SPECIALS

_SITE = 100
_FLAGS = [
    "-O2",
    "-shared",
    "-fPIC",
    "-fvisibility=default",
    "-frounding-math",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
]


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("code", "operands", "initial", "regions")),
        *((name, ctypes.c_int64) for name in "registers region_count blocks warps shared order place block".split()),
        ("message", ctypes.c_char * 200),
    )


def _region(array, writable):
    return array.ctypes.data, array.ctypes.data + array.nbytes, writable


class Emulator:
    def __init__(self):
        self.kernels = {}
        with tempfile.TemporaryDirectory() as folder:
            sources, library = sorted(Path(__file__).parent.glob("*.c")), Path(folder, "emulator.so")
            subprocess.run(["cc", *_FLAGS, *sources, "-lm", "-o", library], check=True)
            self.library = ctypes.CDLL(library)

    def _compiled(self, job):
        if job not in self.kernels:
            with tempfile.TemporaryDirectory() as folder:
                parsed = assembler.parse(job, Path(folder, "kernel.py"))
                self.kernels[job] = Decoded(assembler.to_ptx(job, parsed)), parsed.metadata
        return self.kernels[job]

    def launch(self, decoded, parameters, regions, blocks, threads, shared):
        """The kernel may touch `regions`: each a start, an end, and whether it is writable."""
        if threads != decoded.threads:
            raise InternalError(f"{decoded.name} needs {decoded.threads} threads in a block, and was given {threads}")
        decoded.parameters[:], decoded.initial[SPECIALS["nctaid"]] = parameters, blocks
        constants = (_region(x, False) for x in (decoded.parameters, *decoded.tables.values()))
        regions = np.array([*regions, *constants], np.uint64)
        tables = (x.ctypes.data for x in (decoded.code, decoded.operands, decoded.initial, regions))
        order = zlib.crc32(decoded.code)
        launch = _Launch(*tables, len(decoded.initial), len(regions), blocks, threads // 32, shared, order)
        if self.library.run(ctypes.byref(launch)):
            where = f"block {launch.block}, `{decoded.texts[launch.place]}`"
            raise InternalError(f"{decoded.name}: {launch.message.decode()}, in {where}")

    def run_kernel(self, kernel, buffers, sizes, target):
        """As the interpreter's `run_kernel`, which it leaves a CPU's kernels to."""
        if target is None or target.kind != "cuda":
            return run_kernel(kernel, buffers, sizes, target)
        blocks = evaluate(kernel.task.extent, dict(zip(kernel.sizes, sizes, strict=True)))
        if blocks <= 0:
            return None
        decoded, facts = self._compiled(job_for(kernel, target))
        status, scratch = np.zeros(1, np.int32), np.zeros(blocks * (facts["global_scratch_size"] or 0) + 128, np.uint8)
        tensors, written = [buffers[argument.slot] for argument in kernel.arguments], written_arguments(kernel)
        regions = [
            (x.data_ptr(), x.data_ptr() + byte_span(x), a in written)
            for a, x in zip(kernel.arguments, tensors, strict=True)
        ]
        regions += [_region(status, True), _region(scratch, True)]
        values = [*(x.data_ptr() for x in tensors), *sizes, *([status.ctypes.data, _SITE] if can_fail(kernel) else [])]
        values += [-(-scratch.ctypes.data // 128) * 128, 0]
        self.launch(decoded, values, regions, blocks, 32 * facts["num_warps"], facts["shared"])
        return int(status[0]) - _SITE if status[0] else None

    @contextlib.contextmanager
    def in_use(self):
        """Temporarily makes the Program interpreter run GPU kernels on this emulator."""
        with mock.patch.object(program, "run_kernel", self.run_kernel):
            yield


shared_emulator = functools.cache(Emulator)  # it takes seconds to build
