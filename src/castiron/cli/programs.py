"""Reads a saved program and its inputs, for `castiron explain`, `verify` and `bench`."""

import copy
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

import castiron
from castiron.cli.outcome import Outcome
from castiron.cli.tensors import head_of, members_of, read_inputs
from castiron.errors import CastironError, SetupError


def read_program(path: Path) -> ExportedProgram:
    advice = "Save a program with torch.export.save(torch.export.export(model, args), 'model.pt2')."
    if not head_of(path).startswith(b"PK"):
        raise CastironError(f"{path} is not a .pt2 file. {advice}")
    members = members_of(path)
    if not any("/models/" in name or "serialized_exported_program" in name for name in members):
        signs = {"aotinductor/": "is a compiled package", "/code/": "is TorchScript", "data.pkl": "is from torch.save"}
        kind = next((words for sign, words in signs.items() if any(sign in name for name in members)), "has no program")
        raise CastironError(f"{path} {kind}. {advice}")
    from castiron.jit.torch_version import check_torch  # this takes seconds, so bad files are refused first

    check_torch()
    import castiron.serving.experts  # noqa: F401  (a program may call its operator)
    from castiron.compat.exported import quietly

    try:
        with quietly("torch.export"), path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # a damaged archive can fail anywhere
        reason = str(error.__context__ or error).strip().partition("\n")[0]
        raise CastironError(f"{path} is damaged, or this PyTorch can't read it: {reason}") from None


def check_device(device: str | None) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise SetupError("PyTorch sees no NVIDIA GPU here. Try --device cpu, or run: castiron doctor")


@dataclass(frozen=True)
class Call:
    program: ExportedProgram
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: dict[str, Any]  # for torch.compile

    def fresh(self) -> tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]:
        """The module and its arguments, as copies that a call may change."""
        from castiron.compat.exported import module_of

        return module_of(self.program), *copy.deepcopy((self.args, self.kwargs))


def read_call(arguments: Namespace) -> Call:
    """Reads the program and its inputs, and checks that they run in eager PyTorch."""
    program = read_program(arguments.program)
    from castiron.compat import exported
    from castiron.exporting.pytrees import input_names

    check_device(arguments.device)
    program = exported.on_device(program, arguments.device) if arguments.device else program
    given = read_inputs(arguments.inputs, input_names(program)) if arguments.inputs else None
    if given is None and program.example_inputs is None:
        raise CastironError(f"{arguments.program} was saved with no example inputs, so give some files of inputs.")
    try:
        args, kwargs = exported.arguments_for(program, given)
        with torch.no_grad():
            exported.module_of(program, checked=True)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    except Exception as error:  # each operator has its own way to refuse an input
        reason = str(error).strip().partition("\n")[0]
        raise CastironError(f"PyTorch can't run {arguments.program} on these inputs: {reason}") from None
    return Call(program, args, kwargs, {"options": {"mode": arguments.mode, "freeze": arguments.freeze}})


@torch.no_grad()
def explain(arguments: Namespace) -> Outcome:
    if (page := arguments.output) and page.suffix not in (".html", ".htm"):
        raise CastironError(f"The report is an HTML page, so its name ends in .html, and {page} does not.")
    call = read_call(arguments)
    module, args, kwargs = call.fresh()
    report = castiron.explain(module, *args, kwargs=kwargs, **call.settings)
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        report.save(page)
    facts = {name: getattr(report, name) for name in ("launches", "library_calls", "fallbacks", "workspace_bytes")}
    kernels = [{"name": x.name, "operators": x.operators, "source": x.source} for x in report.kernels]
    return Outcome(f"{report}\nWritten to {page}" if page else str(report), {**facts, "kernels": kernels})


@torch.no_grad()
def verify(arguments: Namespace) -> Outcome:
    call = read_call(arguments)
    module, args, kwargs = call.fresh()
    verdict = castiron.verify(module, *args, kwargs=kwargs, **call.settings)
    facts = {name: getattr(verdict, name) for name in ("launches", "problem", "kernel", "stage", "operators")}
    return Outcome(str(verdict), facts | {"reproducer": verdict.reproducer and str(verdict.reproducer)}, bool(verdict))
