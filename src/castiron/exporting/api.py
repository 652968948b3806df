"""`castiron.export` and `castiron.load`. Loading needs no PyTorch, so this imports none."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from castiron.compat.garbage import collecting_rarely
from castiron.exporting.loading import Model
from castiron.targets.cpu.fenv import ieee_arithmetic


def export(
    model: Any,
    args: Sequence[Any] | None,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    target: str = "cpu",
    archs: Sequence[str] | None = None,
    platform: str | None = None,
    name: str = "model",
    *,
    kwargs: Mapping[str, Any] | None = None,
    embed_weights: bool = False,
    cublaslt: bool = False,
    trust_size_one: bool = False,
) -> Path:
    """Compiles a model into a C library that needs no PyTorch, and returns `path`.

    `model` is a module, with example `args` and `kwargs` and torch.export's `dynamic_shapes`; or an ExportedProgram; or
    a dict of those by name, for several entry points over one set of weights. `path` is a folder, a .zip or a .pt2.
    `target` is "cpu" or "cuda", `archs` a list such as ["x86-64-v3"] or ["sm_90"], and `platform` "linux" or "windows".
    With `cublaslt`, a CUDA library loads cuBLASLt and leaves large plain matmuls to it.
    With `trust_size_one`, a dynamic size may be 1 even if a line of the model may then go another way.
    """
    from castiron.cache.store import open_store
    from castiron.exporting.compiler import started_compiler
    from castiron.exporting.install import check_request
    from castiron.exporting.machines import choose_machine

    machine = choose_machine(target, archs, platform, cublaslt)
    check_request(Path(path), name, machine)
    with started_compiler(machine, open_store()) as compiler, collecting_rarely(), ieee_arithmetic():
        from castiron.jit.torch_version import check_torch  # these imports take seconds

        check_torch()
        from castiron.exporting.tracing import trace
        from castiron.exporting.writing import write_export

        traced = trace(model, args, kwargs, dynamic_shapes, trust_size_one)
        write_export(traced, Path(path), name, compiler, embed_weights)
    return Path(path)


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, device: int = 0, cuda_graphs: bool = False
) -> Model:
    """An exported folder or .zip, as a function of torch tensors or NumPy arrays. It runs the library's native code."""
    for what, number in (("threads", threads or 0), ("device", device)):
        if not isinstance(number, Integral) or not 0 <= int(number) < 1 << 31:
            raise ValueError(f"{what} must be a number from 0 up, and is {number!r}.")
    return Model(Path(path), threads or 0, device, cuda_graphs)
