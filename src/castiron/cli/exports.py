"""`castiron export` and `castiron run`."""

import tempfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from castiron.cli.outcome import Outcome, finite
from castiron.cli.programs import read_program
from castiron.cli.tensors import check_output, read_inputs, write_outputs
from castiron.errors import CastironError
from castiron.exporting import api
from castiron.exporting.signature import dtype_name


def export(arguments: Namespace) -> Outcome:
    paths, output = arguments.programs, arguments.output
    names = [path.stem for path in paths] if paths[1:] else ["forward"]
    if len(set(names)) < len(names):
        raise CastironError("Each entry point is named after its file, so the files' names must differ.")
    programs = dict(zip(names, map(read_program, paths), strict=True))
    if output.exists() and any(map(output.samefile, paths)):
        raise CastironError(f"The export would replace the program {output}. Give -o another name.")
    archs = arguments.archs and [arch for word in arguments.archs for arch in word.split(",")]
    passed = "target", "platform", "name", "embed_weights", "cublaslt", "trust_size_one"
    settings = {name: getattr(arguments, name) for name in passed}
    try:
        api.export(programs, None, output, archs=archs, **settings)
    except ValueError as error:
        raise CastironError(str(error)) from None
    return Outcome(f"Exported to {output}", {"path": str(output), "entries": names})


def _load(path: Path, threads: int | None) -> api.Model:
    if path.suffix != ".pt2" or path.is_dir():
        return api.load(path, threads=threads)
    with tempfile.TemporaryDirectory(prefix="castiron-") as scratch:
        return api.load(api.export(read_program(path), None, Path(scratch, "export")), threads=threads)


def run(arguments: Namespace) -> Outcome:
    model, output = _load(arguments.model, arguments.threads), arguments.output
    name = arguments.entry or next(iter(model.entries))
    if name not in model.entries:
        raise CastironError(f"The model has no entry {name!r}. It has: {', '.join(model.entries)}.")
    entry = model.entries[name]
    if output:
        check_output(output, len(entry.outputs))
        weights = arguments.weights, arguments.model / (model.manifest["weights"] or "")
        if output.exists() and any(file and file.exists() and output.samefile(file) for file in weights):
            raise CastironError(f"The outputs would replace the weights {output}. Give -o another name.")
    inputs = read_inputs(arguments.inputs, entry.inputs)
    if arguments.weights:
        model.swap_weights(arguments.weights)
        model.reset()  # so that state starts from that file too
    try:
        results = entry.run(inputs)
    except (ValueError, IndexError, MemoryError) as error:
        raise CastironError(str(error)) from None
    tensors = (x if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x)) for x in results)
    outputs = dict(zip(entry.outputs, tensors, strict=True))
    if output:
        write_outputs(output, outputs)
    return _account(outputs, output, arguments.json)


def _values(item: Any) -> Any:
    return [*map(_values, item)] if isinstance(item, list) else finite(item)


def _account(outputs: Mapping[str, torch.Tensor], file: Path | None, as_json: bool) -> Outcome:
    """Describes the outputs, with their values unless those were written to a file."""
    lines, facts = [], {}
    for name, tensor in outputs.items():
        lines.append(f"{name}: {dtype_name(tensor)}{list(tensor.shape)}")
        facts[name] = {"dtype": dtype_name(tensor), "shape": list(tensor.shape)}
        if file is None and as_json:
            facts[name]["values"] = _values(tensor.tolist())
        elif file is None:
            is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
            lines.append(str((tensor.float() if is_narrow else tensor).numpy()))
    lines += [f"Written to {file}"] if file else []
    return Outcome("\n".join(lines), {"outputs": facts, "path": file and str(file)})
