"""A .pt2 package, for hosts that load models with AOTInductor's loader. c/aoti.c has the functions that it calls."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from castiron.compat import exported
from castiron.errors import CastironError
from castiron.exporting import manifest
from castiron.exporting.machines import Machine
from castiron.exporting.signature import Signature
from castiron.exporting.tables import c_string
from castiron.exporting.tracing import Traced


def adapter_values(traced: Traced, signatures: Sequence[Signature]) -> dict[str, str]:
    """What aoti.c needs to know of the model."""
    (program, *others), signature = traced.programs.values(), signatures[0]
    if others:
        raise CastironError("A .pt2 package has one entry point. Export to a folder or a .zip for more.")
    ports = (*signature.inputs, *signature.outputs)
    if any(port.is_number for port in ports) or program.call_spec.out_spec.num_leaves != len(signature.outputs):
        raise CastironError("A .pt2 package can take and return only tensors. Export to a folder or a .zip instead.")
    if any(not isinstance(x, torch.Tensor | None) for x in exported.user_inputs(program)):
        raise CastironError(
            "PyTorch's loader passes a .pt2 package only tensors, so another argument would keep its example's value "
            "whatever a call gave. Make it a tensor or an attribute of the module, or export to a folder or a .zip."
        )
    return dict(zip(("IN_SPEC", "OUT_SPEC"), map(c_string, exported.serialized_specs(program)), strict=True))


def package(folder: Path, name: str, machine: Machine) -> dict[str, Path]:
    """The files of the archive by name, from those of a built export."""
    inside = "model/data/aotinductor/model"
    texts = {
        "model/archive_format": "pt2",
        "model/archive_version": "0",
        "model/byteorder": "little",
        "model/.data/version": "6\n",
        f"{inside}/model.wrapper.cpp": "// PyTorch 2.11 finds the metadata by the name of this file.\n",
        f"{inside}/model.wrapper_metadata.json": json.dumps({"AOTI_DEVICE_KEY": machine.target}),
    }
    files = {}
    for number, (label, text) in enumerate(texts.items()):
        files[label] = folder / f"text{number}"
        files[label].write_text(text)
    files[f"{inside}/model.wrapper.so"] = folder / machine.library(name)
    files[f"model/extra/{manifest.NAME}"] = folder / manifest.NAME
    if (weights := folder / f"{name}.safetensors").exists():
        files[f"{inside}/{weights.name}"] = weights
    return files
