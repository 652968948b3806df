"""`castiron bench`."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import castiron
from castiron.cli.outcome import Outcome
from castiron.cli.programs import Call, read_call
from castiron.jit.backend import backend


def _bound(call: Call, wrap: Callable[[torch.nn.Module], Any]) -> Callable[[], Any]:
    module, args, kwargs = call.fresh()
    return partial(wrap(module), *args, **kwargs)


def _exported(call: Call, target: str, cuda_graphs: bool, _: torch.nn.Module) -> Any:
    with tempfile.TemporaryDirectory(prefix="castiron-") as scratch:
        folder = castiron.export(call.program, None, Path(scratch, "export"), target=target)
        return castiron.load(folder, threads=torch.get_num_threads(), cuda_graphs=cuda_graphs)


@torch.no_grad()
def bench(arguments: Namespace) -> Outcome:
    call = read_call(arguments)
    from castiron.cli.timing import compare
    from castiron.compat.exported import traced_tensors

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    tensors = traced_tensors(call.program)
    target = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    wraps: dict[str, Callable[[torch.nn.Module], Any]] = {
        "eager": lambda module: module,
        "castiron": partial(torch.compile, backend=backend, dynamic=False, **call.settings),
        "export": partial(_exported, call, target, arguments.mode in ("reduce-overhead", "max-autotune")),
        "inductor": partial(torch.compile, mode=arguments.mode, dynamic=False),
    }
    makers = {name: partial(_bound, call, wraps[name]) for name in ("eager", "castiron", *arguments.others)}
    float_bytes = min((tensor.itemsize for tensor in tensors if tensor.is_floating_point()), default=4)
    generator = torch.cuda if target == "cuda" else torch.random
    before = generator.get_rng_state()
    makers["eager"]()()
    return compare(makers, float_bytes, is_random=not before.equal(generator.get_rng_state()))
