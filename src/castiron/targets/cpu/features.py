"""The CPUs that code can be generated for, and which of them this machine is."""

import ctypes
import os
import platform
from dataclasses import replace
from functools import cache
from pathlib import Path

from castiron.errors import SetupError
from castiron.ir.target import Target
from castiron.targets.cpu.heuristics import HEURISTICS

_V3 = frozenset({"avx2", "fma", "f16c"})
# For each architecture: its features, the bytes of a vector register, and those of a typical L2 cache.
_ARCHS = {
    "x86-64": (frozenset[str](), 16, 256 << 10),
    "x86-64-v3": (_V3, 32, 512 << 10),
    "x86-64-v4": (_V3 | {"avx512"}, 64, 1 << 20),
    "armv8-a": (frozenset({"neon", "fma"}), 16, 512 << 10),
}
# What may follow an architecture's name, as in "x86-64-v4+vnni": the flag in /proc/cpuinfo, and the compiler's.
_EXTENSIONS = {
    "x86-64-v3": {"vnni": ("avx_vnni", "-mavxvnni")},
    "x86-64-v4": {
        "vnni": ("avx512_vnni", "-mavx512vnni"),
        "bf16": ("avx512_bf16", "-mavx512bf16"),
        "amx": ("amx_tile", "-mamx-tile"),
    },
}
_LLC_SHARE = 8 << 20  # bytes for each core; a virtual machine is told of the whole last cache, which others fill too
_V3_FLAGS = frozenset("avx avx2 bmi1 bmi2 f16c fma abm movbe popcnt sse4_2 ssse3".split())
_V4_FLAGS = _V3_FLAGS | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


def named_target(arch: str) -> Target:
    """A typical machine of an architecture, such as "x86-64-v3" or "x86-64-v4+vnni+bf16"."""
    base, *extensions = arch.split("+")
    if base not in _ARCHS or not set(extensions) <= set(_EXTENSIONS.get(base, ())):
        known = (name + "".join(f"[+{extension}]" for extension in _EXTENSIONS.get(name, ())) for name in _ARCHS)
        raise ValueError(f"castiron has no CPU architecture {arch!r}. All of them: {', '.join(known)}.")
    features, vector_bytes, l2_bytes = _ARCHS[base]
    registers = 32 if features & {"avx512", "neon"} else 16
    return Target(
        kind="cpu",
        arch=base,
        features=features.union(extensions),
        processors=8,
        vector_bytes=vector_bytes,
        llc_bytes=16 << 20,
        l1_bytes=32 << 10,
        l2_bytes=l2_bytes,
        vector_registers=registers,
        heuristics=HEURISTICS,
    )


def host_target() -> Target:
    """The best architecture that this machine runs, with its own caches and the cores that the process may use."""
    typical = named_target(_host_arch())
    caches = _cache_sizes()
    l2, cores = caches.get(2, typical.l2_bytes), available_cores()
    llc = min(caches[max(caches)] if caches else typical.llc_bytes, cores * _LLC_SHARE)
    return replace(typical, processors=cores, l2_bytes=l2, llc_bytes=max(l2, llc))


def available_cores() -> int:
    """Those that the process may run on, or fewer if a container's quota gives it less time than that."""
    return min((len(os.sched_getaffinity(0)), *cgroup_quotas()))


@cache
def cgroup_quotas(root: str = "/") -> tuple[int, ...]:
    """In whole cores, those of the process's cgroup and its ancestors. exporting/c/system.c does the same."""
    quotas = []
    for line in _words(Path(root, "proc/self/cgroup")) or ["0::/"]:
        _, controllers, group = (*line.split(":", 2), "", "")[:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1, or 2
        # A container may be told the host's path, and have only the end of it mounted.
        for part in (inner := Path(group.lstrip("/")), *inner.parents):
            folder = Path(root, "sys/fs/cgroup", "cpu" if controllers else "", part)
            match [word for name in names for word in _words(folder / name)]:
                case [quota, period] if quota.isdigit():
                    quotas.append(max(int(quota) // int(period), 1))
    return tuple(quotas)


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def machine_flags(target: Target) -> list[str]:
    """What tells gcc or clang to use the target's instructions, and no others."""
    extensions = _EXTENSIONS.get(target.arch, {})
    flags = [f"-march={target.arch}", *(flag for name, (_, flag) in extensions.items() if name in target.features)]
    return [*flags, "-mprefer-vector-width=512"] if "avx512" in target.features else flags


@cache
def _host_arch() -> str:
    machine = platform.machine().lower()
    if machine in ("aarch64", "arm64"):
        return "armv8-a"
    if machine not in ("x86_64", "amd64"):
        raise SetupError(f"castiron generates code for x86-64 and 64-bit Arm CPUs, and this one is {machine}.")
    try:
        with open("/proc/cpuinfo") as lines:
            flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    except OSError:
        return "x86-64"
    if not {"amx_bf16", "amx_int8"} <= flags or not _allow_tiles():
        flags.discard("amx_tile")
    base = "x86-64-v4" if _V4_FLAGS <= flags else "x86-64-v3" if _V3_FLAGS <= flags else "x86-64"
    return "+".join([base, *(name for name, (flag, _) in _EXTENSIONS.get(base, {}).items() if flag in flags)])


def _allow_tiles() -> bool:
    """Linux kills a process that uses AMX without asking."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


@cache
def _cache_sizes() -> dict[int, int]:
    """Bytes by level, for the levels past the first that the system reports."""
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kibibytes = (int((folder / name).read_text().strip("K\n")) for name in ("level", "size"))
        except (OSError, ValueError):
            continue
        if level > 1 and kibibytes:
            sizes[level] = kibibytes << 10
    return sizes
