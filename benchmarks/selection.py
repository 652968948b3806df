"""Choosing workloads and contenders on a command line, and building a workload."""

import argparse
import importlib

import torch
import zoo  # noqa: F401
from contenders import CONTENDERS
from workloads import WORKLOADS, Job


def add_arguments(parser: argparse.ArgumentParser, device: str, contenders: str) -> None:
    groups = ", ".join(dict.fromkeys(group for group, _ in WORKLOADS.values()))
    parser.add_argument("names", nargs="*", help=f"workloads or groups ({groups}); default: all")
    parser.add_argument("--device", default=device, choices=["cpu", "cuda"])
    parser.add_argument("--with", dest="contenders", default=contenders, help=", ".join(CONTENDERS))
    parser.add_argument("--dynamic", action="store_true", help="make batch sizes and sequence lengths symbolic")
    parser.add_argument("--import", dest="modules", action="append", default=[], help="a module of more workloads")


def chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The workloads, in the order in which they were named, and the contenders."""
    for module in options.modules:
        importlib.import_module(module)
    contenders = options.contenders.replace(",", " ").split()
    known = {*WORKLOADS, *(group for group, _ in WORKLOADS.values())}
    for given, valid in ((options.names, known), (contenders, set(CONTENDERS))):
        if unknown := set(given) - valid:
            parser.error(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(sorted(valid))}")
    wanted = options.names or WORKLOADS
    names = [name for given in wanted for name, (group, _) in WORKLOADS.items() if given in (name, group)]
    return list(dict.fromkeys(names)), contenders


def build(name: str, device: str, dynamic: bool) -> Job | None:
    """None if the workload isn't for this device."""
    torch._dynamo.config.capture_scalar_outputs = True
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    torch.manual_seed(0)
    job = WORKLOADS[name][1](device)
    for arg in filter(torch.is_tensor, job.args if job and dynamic else ()):
        token_ids = arg.ndim == 2 and not arg.is_floating_point()
        for dim in range(2 if token_ids else 1):
            torch._dynamo.maybe_mark_dynamic(arg, dim)
    return job


def label(name: str, contender: str) -> dict:
    """The start of a row of results."""
    return {"workload": name, "contender": contender}
