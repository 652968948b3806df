"""Runs hand-written CPU kernels with each compiler and instruction set, and skips those that this machine lacks."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

from castiron.ir.dtype import DType
from castiron.ir.index import evaluate
from castiron.ir.kernel import Kernel
from castiron.targets.cpu.features import host_target, named_target
from castiron.targets.cpu.toolchain import compile_kernels

# Reads the requests that `_emulate` writes, and answers each with the status and the buffers.
_DRIVER = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
static long number(void) { long n = 0; fread(&n, 8, 1, stdin); return n; }
static char *bytes(long n) { char *p = malloc(n + 1); p[fread(p, 1, n, stdin)] = 0; return p; }
int main(void) {
  for (long n; (n = number());) {
    void *library = dlopen(bytes(n), RTLD_NOW), *buffers[99];
    void (*kernel)(void **, char *, long, long, void *, int *, int) = dlsym(library, bytes(number()));
    long tasks = number(), count = number(), lengths[99];
    char *sizes = bytes(number());
    int status = 0;
    for (int k = 0; k < count; k++) buffers[k] = bytes(lengths[k] = number());
    kernel(buffers, sizes, 0, tasks, aligned_alloc(64, 1 << 22), &status, 100);
    fwrite(&status, 4, 1, stdout);
    for (int k = 0; k < count; k++) fwrite(buffers[k], 1, lengths[k], stdout);
  }
}
"""


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.label)


@dataclass
class Job:
    kernel: Kernel
    buffers: Sequence[torch.Tensor]
    sizes: Sequence[int] = ()
    status: int = 0  # after the run: zero, or 100 plus the code of a Fail

    @property
    def tasks(self) -> int:
        return evaluate(self.kernel.task.extent, dict(zip(self.kernel.sizes, self.sizes, strict=True)))


@dataclass(frozen=True)
class Machine:
    compiler: str
    arch: str

    def __str__(self) -> str:
        return f"{self.compiler}-{self.arch}"

    @property
    def target(self):
        return named_target(self.arch)

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // 4

    def run(self, jobs: Sequence[Job]) -> None:
        """Skips the test if the kernels compile, but can't run here."""
        if not shutil.which(self.compiler):
            pytest.skip(f"needs {self.compiler}")
        host = host_target()
        if host.arch == "armv8-a" and self.arch != host.arch:
            pytest.skip("needs a compiler for x86-64")
        with mock.patch.dict(os.environ, CC=self.compiler):
            binaries = compile_kernels([job.kernel for job in jobs], self.target, None)
        with tempfile.TemporaryDirectory() as folder:
            paths = {binary.image: Path(folder, f"{binary.symbol}.so") for binary in binaries}
            for image, path in paths.items():
                path.write_bytes(image)
            entries = [(str(paths[binary.image]), binary.symbol) for binary in binaries]
            # AVX2's VNNI and AVX-512's are different instructions, and a CPU may have either alone.
            if self.target.features <= host.features and ("+" not in self.arch or self.target.arch == host.arch):
                for job, entry in zip(jobs, entries, strict=True):
                    _call(job, *entry)
            elif self.arch == "armv8-a" and shutil.which("qemu-aarch64"):
                _emulate(jobs, entries, Path(folder, "driver"))
            else:
                pytest.skip(f"compiled, but this CPU can't run {self.arch}")


MACHINES = [
    Machine("gcc", "x86-64-v3"),
    Machine("clang", "x86-64-v3"),
    Machine("gcc", "x86-64"),
    Machine("gcc", "x86-64-v4"),
    Machine("aarch64-linux-gnu-gcc", "armv8-a"),
]
if os.environ.get("CASTIRON_TEST_ALL_CPUS"):
    MACHINES += [Machine("clang", "x86-64"), Machine("clang", "x86-64-v4")]
every_machine = pytest.mark.parametrize("machine", MACHINES, ids=str)


def _call(job: Job, path: str, symbol: str) -> None:
    status, scratch = ctypes.c_int32(), torch.empty(1 << 22, dtype=torch.uint8)
    ctypes.CDLL(path)[symbol](
        (ctypes.c_void_p * len(job.buffers))(*(buffer.data_ptr() for buffer in job.buffers)),
        (ctypes.c_int64 * len(job.sizes))(*job.sizes),
        ctypes.c_int64(0),
        ctypes.c_int64(job.tasks),
        ctypes.c_void_p(scratch.data_ptr()),
        ctypes.byref(status),
        100,
    )
    job.status = status.value


def _emulate(jobs: Sequence[Job], entries: Sequence[tuple[str, str]], driver: Path) -> None:
    def number(value: int) -> bytes:
        return value.to_bytes(8, "little", signed=True)

    def counted(data: bytes) -> bytes:
        return number(len(data)) + data

    request = []
    for job, (path, symbol) in zip(jobs, entries, strict=True):
        request += [counted(path.encode()), counted(symbol.encode()), number(job.tasks), number(len(job.buffers))]
        request.append(counted(b"".join(map(number, job.sizes))))
        request += [counted(ctypes.string_at(buffer.data_ptr(), buffer.nbytes)) for buffer in job.buffers]
    subprocess.run(["aarch64-linux-gnu-gcc", "-w", "-xc", "-", "-o", driver], input=_DRIVER.encode(), check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", driver]
    answer, at = subprocess.run(command, input=b"".join(request), stdout=subprocess.PIPE, check=True).stdout, 0
    for job in jobs:
        job.status, at = int.from_bytes(answer[at : at + 4], "little"), at + 4
        for buffer in job.buffers:
            ctypes.memmove(buffer.data_ptr(), answer[at : at + buffer.nbytes], buffer.nbytes)
            at += buffer.nbytes
