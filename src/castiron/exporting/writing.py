"""Runs an export from start to end. It is built in a temporary folder, so a failed export changes nothing."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import castiron
from castiron.exporting import aoti, install, manifest
from castiron.exporting.builds import make_build
from castiron.exporting.capture import capture
from castiron.exporting.compiler import Compiler
from castiron.exporting.machines import fitted_to
from castiron.exporting.project import Project
from castiron.exporting.tables import TableWriter, signature_comment
from castiron.exporting.tracing import Traced
from castiron.jit.compile import with_torch_settings
from castiron.options import Options


def write_export(traced: Traced, path: Path, name: str, compiler: Compiler, embed_weights: bool) -> None:
    options = with_torch_settings(Options(libraries=False))
    # One Graph serves every architecture: without libraries, lowering asks only whether the target is a CPU.
    entries, weights = capture(traced, options, compiler.machine.archs[0].target)
    machine = fitted_to(compiler.machine, (entry.graph for entry in entries))
    signatures = [entry.signature for entry in entries]
    adapter = aoti.adapter_values(traced, signatures) if path.suffix == ".pt2" else None
    # Only now, or lowering would call other vendor libraries too.
    options = replace(options, libraries=machine.cublaslt, libraries_8bit=False)
    builds = [make_build(entries, weights, arch, options, compiler.store, bool(adapter)) for arch in machine.archs]
    tables = TableWriter(name, signatures, builds, weights, embed_weights)

    path = path.absolute()
    nearest = next(folder for folder in (path, *path.parents) if folder.is_dir())  # on the same file system
    with tempfile.TemporaryDirectory(prefix=".castiron-", dir=nearest) as aside:
        folder = Path(aside, "export")
        folder.mkdir()
        project = Project(folder, name, machine)
        project.lay_out(signature_comment(name, machine.target, signatures), tables, builds)
        if adapter:
            project.add_template("aoti.c", **adapter)
        project.build(compiler, with_example=not adapter)
        if not embed_weights:
            weights.write(folder / f"{name}.safetensors")
        files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
        facts = {
            "format": manifest.FORMAT,
            "format_version": manifest.VERSION,
            "castiron_version": castiron.__version__,
            "name": name,
            "target": machine.target,
            "platform": machine.platform,
            "processor": machine.processor,
            "archs": [arch.name for arch in machine.archs],
            "cublaslt": any(build.uses_cublaslt for build in builds),
            "library": machine.library(name),
            "weights": None if embed_weights else f"{name}.safetensors",
            "has_state": any(weight.is_state for weight in weights.all),
            "entries": [signature.to_json() for signature in signatures],
            "files": {label: manifest.checksum(file) for label, file in files.items()},
        }
        files[manifest.NAME] = folder / manifest.NAME
        files[manifest.NAME].write_text(json.dumps(facts, indent=1) + "\n")

        install.move_into_place(folder, aoti.package(folder, name, machine) if adapter else files, path)
