"""`castiron doctor`. Each check tries the feature itself, and its error says how to fix it."""

import ctypes
import importlib
import os
import platform
import shutil
import subprocess
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import castiron
from castiron.cache.remote import RedisStore
from castiron.cli.cache import checked_store, mebibytes
from castiron.cli.outcome import Outcome, table
from castiron.errors import SetupError
from castiron.targets.cpu.features import host_target
from castiron.targets.cpu.toolchain import compile_flags, explain_failure, find_compiler


class _Absent(Exception):
    """An optional dependency is missing."""


def _pytorch() -> str:
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise SetupError(f"It can't be imported ({error}). Install it: pip install torch") from None
    from castiron.jit.torch_version import check_torch

    check_torch()
    return f"{torch.__version__}, on Python {platform.python_version()}"


def _cpu() -> str:
    target = host_target()
    features = ", ".join(sorted(target.features)) or "no AVX2, so kernels will be slow"
    return f"{target.arch} ({features}), {target.processors} cores"


def _compiler() -> str:
    command = find_compiler()
    with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
        Path(folder, "probe.c").write_text("#include <pthread.h>\nint probe(void) { return 7; }\n")
        flags = [*compile_flags(host_target()), "-shared", "-fPIC", "probe.c", "-o", "probe.so"]
        built, version = (
            subprocess.run([*command, *words], cwd=folder, capture_output=True, text=True, errors="replace")
            for words in (flags, ["--version"])
        )
        if built.returncode or not Path(folder, "probe.so").exists():
            reason = built.stderr.strip().partition("\n")[0] or "it made nothing"
            raise explain_failure(command, f"{command[0]} can't build a library ({reason}).")
        try:
            ctypes.CDLL(f"{folder}/probe.so")
        except OSError as error:
            advice = "Set CC to a compiler for this machine, and TMPDIR to a folder that isn't mounted noexec."
            raise SetupError(f"What {command[0]} builds can't be loaded ({error}). {advice}") from None
    return f"{command[0]}: " + version.stdout.partition("\n")[0]


def _driver_version() -> int | None:
    """Such as 12080 for CUDA 12.8."""
    try:
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        driver.cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return version.value or None


def _driver() -> str:
    if (version := _driver_version()) is None:
        raise _Absent("No NVIDIA driver. For a GPU, install one, and start a container with --gpus all.")
    if version < 12000:
        raise SetupError(f"It is for CUDA {version // 1000}, and kernels need 12 or later. Update the NVIDIA driver.")
    return f"for CUDA {version // 1000}.{version % 1000 // 10}"


def _gpus() -> list[str]:
    import torch

    return [f"cuda:{number}" for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]


def _gpu() -> str:
    import torch

    from castiron.jit.machine import target_for

    if not _gpus():
        if _driver_version() is None:
            raise _Absent("None. Compiling for the CPU and exporting for a GPU need none.")
        if torch.version.cuda is None:
            raise _Absent("This PyTorch is built without CUDA. For a GPU, install a CUDA build from pytorch.org.")
        raise _Absent(f"PyTorch sees none. Check CUDA_VISIBLE_DEVICES, and the driver's CUDA {torch.version.cuda}.")
    try:
        trial = torch.compile(lambda x: x * 2 + 1, backend="castiron", options={"strict": True})
        is_right = trial(torch.ones(4, device="cuda")).tolist() == [3] * 4
    except Exception as error:
        reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
        raise SetupError(f"A trial kernel failed ({reason}). Check the driver and Triton.") from None
    if not is_right:
        raise SetupError("A trial kernel gave a wrong result. Please report that.")
    return ", ".join(f"{torch.cuda.get_device_name(gpu)} ({target_for(gpu).arch})" for gpu in _gpus())


def _triton() -> str:
    from castiron.targets.cuda.assembler import triton_version

    try:
        return triton_version()
    except SetupError as error:
        raise error if _gpus() else _Absent(error) from None


def _cache() -> str:
    store = checked_store()
    sizes = [entry.size for entry in store.entries()]
    summary = f"{store.root}: {len(sizes)} entries, {mebibytes(sum(sizes))} of at most {mebibytes(store.limit)}"
    nearest = next(folder for folder in (store.root, *store.root.parents) if folder.exists())
    advice = "so each process compiles afresh what it lacks. Set CASTIRON_CACHE_DIR to another folder."
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise SetupError(f"{store.root} can't be written, {advice}")
    if shutil.disk_usage(nearest).free < 64 << 20:
        raise SetupError(f"The disk of {store.root} is full, {advice}")
    return summary


def _shared_cache() -> str:
    if not (url := os.environ.get("CASTIRON_REMOTE_CACHE")):
        raise _Absent("None. CASTIRON_REMOTE_CACHE=redis://... shares compiled code between machines.")
    if not (secret := os.environ.get("CASTIRON_REMOTE_CACHE_KEY")):
        raise SetupError("It is ignored. Set CASTIRON_REMOTE_CACHE_KEY to a secret to sign its entries with.")
    with warnings.catch_warnings(record=True, action="always") as heard:
        RedisStore(url, os.fsencode(secret)).get("doctor", "anything")  # the process's own one warns only once
    if heard:
        raise SetupError(f"{heard[-1].message} (Check CASTIRON_REMOTE_CACHE and CASTIRON_REMOTE_CACHE_KEY.)")
    return "The server answers."


_CHECKS: dict[str, Callable[[], str]] = {
    "PyTorch": _pytorch,
    "compiler": _compiler,
    "CPU": _cpu,
    "GPU": _gpu,
    "driver": _driver,
    "Triton": _triton,
    "cache": _cache,
    "shared cache": _shared_cache,
}


def _result(check: Callable[[], str]) -> dict[str, str]:
    try:
        return {"status": "ok", "detail": check()}
    except _Absent as absent:
        return {"status": "absent", "detail": str(absent)}
    except Exception as error:  # one broken part may break the check of another in any way
        return {"status": "problem", "detail": " ".join(str(error).split())}


def doctor(arguments: Namespace) -> Outcome:
    results = {name: _result(check) for name, check in _CHECKS.items()}
    problems = [name for name, result in results.items() if result["status"] == "problem"]
    rows = table(((name, *result.values()) for name, result in results.items()), "<<<")
    verdict = f"To fix: {', '.join(problems)}." if problems else f"castiron {castiron.__version__} is ready."
    return Outcome(f"{rows}\n{verdict}", {"version": castiron.__version__, "checks": results}, not problems)
