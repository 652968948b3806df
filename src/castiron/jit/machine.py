"""The devices of this machine, as targets with toolchains."""

import functools
import importlib.util
from collections.abc import Iterable, Sequence

import torch

from castiron.errors import SetupError
from castiron.ir.graph import Call, Graph
from castiron.ir.kernel import Kernel
from castiron.ir.operators import Region
from castiron.ir.target import Target
from castiron.targets.binary import Binary, Store
from castiron.targets.cpu import toolchain
from castiron.targets.cpu.features import host_target
from castiron.targets.cpu.fenv import ieee_arithmetic


@functools.cache
def _cuda_target(device: str) -> Target:
    if torch.version.hip:
        raise SetupError("castiron compiles for CPUs and NVIDIA GPUs, and this PyTorch was built for AMD's ROCm.")
    if importlib.util.find_spec("triton") is None:
        raise SetupError("castiron needs Triton to compile for CUDA tensors. Install it: pip install 'castiron[cuda]'")
    from castiron.targets.cuda.features import named_target

    card = torch.cuda.get_device_properties(device)
    return named_target(f"sm_{card.major}{card.minor}", card.multi_processor_count, card.L2_cache_size)


def target_for(device: str) -> Target:
    if device == "cpu":
        return host_target()
    if device.startswith("cuda"):
        return _cuda_target(device)
    raise SetupError(f"castiron compiles for CPUs and NVIDIA GPUs, and this graph has tensors on {device!r}.")


def check_tools(devices: Iterable[str]) -> None:
    """Says what to install, before any time is spent on compiling. The runtime needs a C compiler on every device."""
    toolchain.find_compiler()
    for device in devices:
        if device.startswith("cuda"):
            target_for(device)


def devices_of(graph: Graph) -> set[str]:
    devices = {node.device for node in graph.nodes}
    for node in graph.nodes:
        if isinstance(node, Call) and isinstance(node.operator, Region):
            devices.update(*map(devices_of, node.operator.bodies))
    return devices


@ieee_arithmetic()
def build(kernels: Sequence[Kernel], device: str, store: Store | None) -> Sequence[Binary]:
    target = target_for(device)
    if target.is_gpu:
        from castiron.targets.cuda.toolchain import compile_kernels

        return compile_kernels(kernels, target, store)
    return toolchain.compile_kernels(kernels, target, store)


def source_of(kernel: Kernel, device: str) -> str:
    target = target_for(device)
    printer = importlib.import_module(f"castiron.targets.{target.kind}.printer")
    return str(printer.print_kernel(kernel, target, kernel.name))
