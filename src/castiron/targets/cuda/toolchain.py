"""Kernels -> cubins, in parallel."""

import hashlib
import struct
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from castiron.ir.kernel import Kernel
from castiron.ir.target import Target
from castiron.targets.binary import Binary, Store
from castiron.targets.cpu.features import available_cores
from castiron.targets.cuda import assembler
from castiron.targets.cuda.assembler import AssemblyError, Job, Parsed
from castiron.targets.cuda.fallback import fallback_kernel
from castiron.targets.cuda.features import capability
from castiron.targets.cuda.printer import most_stages, parameter_types
from castiron.targets.cuda.source import print_kernel

_KIND = "cubin"
_FORMAT = 2  # of a stored entry
_HEAD = struct.Struct("<3q")  # threads, shared bytes, scratch bytes; the cubin follows
# Bytes of shared memory; a guess. With dependent launch, larger blocks would crowd onto the SMs that are free first.
_LARGE_BLOCK = 24 << 10


class TooLargeError(AssemblyError):
    """A kernel needs more shared memory than the GPU has."""


def job_for(kernel: Kernel, target: Target) -> Job:
    symbol = f"castiron_{kernel.name}"
    return Job(
        source=print_kernel(kernel, target, symbol),
        symbol=symbol,
        types=tuple(parameter_types(kernel, target)),
        aligned=tuple(position for position, argument in enumerate(kernel.arguments) if argument.aligned),
        capability=capability(target.arch),
        warps=kernel.warps,
        stages=most_stages(kernel),
        keeps_ptx="ptx" in target.features,
        uses_pdl=kernel.uses_pdl and "pdl" in target.features,
    )


def compile_kernels(kernels: Sequence[Kernel], target: Target, store: Store | None = None) -> list[Binary]:
    """A kernel that is refused is tried again in simpler forms, and there is one warning for all of those."""
    outcomes = try_kernels(kernels, target, store)
    errors = {n: outcome for n, outcome in enumerate(outcomes) if isinstance(outcome, AssemblyError)}
    tried = {n: kernels[n] for n in errors}
    while tried := {n: found for n, kernel in tried.items() if (found := fallback_kernel(kernel))}:
        for n, outcome in zip(list(tried), try_kernels(list(tried.values()), target, store), strict=True):
            if isinstance(outcome, Binary):
                outcomes[n] = outcome
                del tried[n]
    if hopeless := [n for n in errors if not isinstance(outcomes[n], Binary)]:
        errors[hopeless[0]].kernels = tuple(kernels[n] for n in hopeless)
        raise errors[hopeless[0]]
    if errors:
        warnings.warn(f"castiron uses a simpler kernel, because {errors[min(errors)]}", RuntimeWarning, stacklevel=1)
    return [outcome for outcome in outcomes if isinstance(outcome, Binary)]


def compile_edited(kernel: Kernel, source: str, target: Target) -> Binary:
    """`source` is what `print_kernel` gave for the kernel under its own name, after a user has changed it."""
    job = replace(job_for(kernel, target), source=source, symbol=kernel.name)
    if isinstance(outcome := _unpack(job, _build([job])[job], target), AssemblyError):
        raise outcome
    return outcome


def try_kernels(kernels: Sequence[Kernel], target: Target, store: Store | None = None) -> list[Binary | AssemblyError]:
    """For each kernel its binary, or why it has none."""
    recipe = _FORMAT, assembler.triton_version(), assembler.own_source()
    jobs = [job_for(kernel, target) for kernel in kernels]
    keys = {job: hashlib.sha256(repr((recipe, job)).encode()).hexdigest() for job in jobs}
    stored = {job: entry for job, key in keys.items() if store is not None and (entry := store.get(_KIND, key))}
    built = _build([job for job in keys if job not in stored])
    for job, outcome in built.items():
        if store is not None and isinstance(outcome, bytes):
            store.put(_KIND, keys[job], outcome)
    return [_unpack(job, stored.get(job) or built[job], target) for job in jobs]


def _unpack(job: Job, entry: bytes | AssemblyError, target: Target) -> Binary | AssemblyError:
    if isinstance(entry, AssemblyError):
        return entry
    threads, shared, scratch = _HEAD.unpack_from(entry)
    if shared > target.shared_bytes:
        return TooLargeError(
            f"kernel {job.symbol} needs {shared} bytes of shared memory, and {target.arch} has {target.shared_bytes}"
        )
    early = job.uses_pdl and shared <= _LARGE_BLOCK
    return Binary(job.source, entry[_HEAD.size :], job.symbol, threads, shared, scratch, early)


def _build(jobs: Sequence[Job]) -> dict[Job, bytes | AssemblyError]:
    outcomes: dict[Job, bytes | AssemblyError] = {}
    if not jobs:
        return outcomes
    with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
        pool = ThreadPoolExecutor(available_cores(), "castiron-triton")
        futures: dict[Job, Future[bytes]] = {}
        try:
            # The longest go first, so that none of them is left running alone at the end.
            for number, job in enumerate(sorted(jobs, key=lambda job: (-job.stages, -len(job.source)))):
                path = Path(folder, f"kernel{number}.py")
                try:
                    futures[job] = pool.submit(_finish, job, assembler.parse(job, path), path)
                except AssemblyError as error:
                    outcomes[job] = error
            for job, future in futures.items():
                try:
                    outcomes[job] = future.result()
                except AssemblyError as error:
                    outcomes[job] = error
        finally:
            pool.shutdown(cancel_futures=True)
    return outcomes


def _finish(job: Job, parsed: Parsed, path: Path) -> bytes:
    cubin = assembler.to_cubin(job, ptx := assembler.to_ptx(job, parsed), path)
    image = ptx.encode() if job.keeps_ptx else cubin
    facts = parsed.metadata
    return _HEAD.pack(32 * facts["num_warps"], facts["shared"], facts["global_scratch_size"] or 0) + image
