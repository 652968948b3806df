"""The devices of this machine, as targets with toolchains."""

from collections.abc import Iterable, Sequence

from castiron.backends import BACKENDS, Backend, backend_for
from castiron.errors import SetupError
from castiron.ir.graph import Call, Graph
from castiron.ir.kernel import Kernel
from castiron.ir.operators import Region
from castiron.ir.target import Target
from castiron.targets.binary import Binary, Store
from castiron.targets.cpu.fenv import ieee_arithmetic
from castiron.targets.cpu.toolchain import find_compiler


def _kind(device: str) -> str:
    return device.partition(":")[0]


def target_for(device: str) -> Target:
    if _kind(device) not in BACKENDS:
        raise SetupError(f"castiron compiles for CPUs and NVIDIA GPUs, and this graph has tensors on {device!r}.")
    return BACKENDS[_kind(device)].detect(device)


def backend_of(device: str) -> Backend:
    return backend_for(target_for(device))


def check_tools(devices: Iterable[str]) -> None:
    """Says what to install, before any time is spent on compiling. The runtime needs a C compiler on every device."""
    find_compiler()
    for device in devices:
        if _kind(device) in BACKENDS and not BACKENDS[_kind(device)].is_host:
            target_for(device)


def devices_of(graph: Graph) -> set[str]:
    devices = {node.device for node in graph.nodes}
    for node in graph.nodes:
        if isinstance(node, Call) and isinstance(node.operator, Region):
            devices.update(*map(devices_of, node.operator.bodies))
    return devices


@ieee_arithmetic()
def build(kernels: Sequence[Kernel], device: str, store: Store | None) -> Sequence[Binary]:
    return backend_of(device).compile_kernels(kernels, store)


def source_of(kernel: Kernel, device: str) -> str:
    return backend_of(device).print_kernel(kernel)
