"""One Backend for each kind of target. Importing them imports none of the compiler, so a warm start may."""

from castiron.backends.base import Backend, OptionalPass
from castiron.backends.cpu import CpuBackend
from castiron.backends.cuda import CudaBackend
from castiron.ir.target import Target

__all__ = ["BACKENDS", "Backend", "backend_for", "wants"]

# By `Target.kind`, which is also the type of PyTorch's device.
BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def backend_for(target: Target) -> Backend:
    return BACKENDS[target.kind](target)


def wants(name: OptionalPass, target: Target) -> bool:
    return name in BACKENDS[target.kind].passes
