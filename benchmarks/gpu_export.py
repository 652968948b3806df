#!/usr/bin/env python3
"""Exports a small MLP in a process that sees no GPU, then checks and times its example program on the GPU.

python benchmarks/gpu_export.py
python benchmarks/gpu_export.py --make out      # or export on one machine,
python benchmarks/gpu_export.py --run out       # and run that on another
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import results
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import castiron


def make(folder: Path, device: str) -> None:
    """The folder also gets an input, and eager's result for it."""
    model, x = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid()).eval(), torch.randn(8, 10)
    archs = ["sm_89", "sm_90", "sm_120"] if device == "cuda" else None
    castiron.export(model, (x,), folder, ({0: torch.export.Dim("batch", min=1, max=1024)},), device, archs)
    save_file({"input": x}, folder / "inputs.safetensors")
    save_file({"output_0": model(x).detach()}, folder / "eager.safetensors")


def run(folder: Path, outputs: Path) -> float:
    """The seconds of a call."""
    command = [folder / "model_run", folder / "inputs.safetensors", outputs, "--repeat", "2000"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    torch.testing.assert_close(load_file(outputs), load_file(folder / "eager.safetensors"))
    print(printed, "The result agrees with eager's.", sep="")
    return float(printed.split()[0]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--make", type=Path, metavar="FOLDER")
    parser.add_argument("--run", type=Path, metavar="FOLDER")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    results.add_arguments(parser)
    options = parser.parse_args()
    if options.make:
        make(options.make, options.device)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.run or Path(scratch, "export")).absolute()
        if not options.run:
            command = [sys.executable, __file__, "--make", folder, "--device", options.device]
            subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
        time = run(folder, Path(scratch, "outputs.safetensors"))
    results.Results(options, options.device).add({"time": time})


if __name__ == "__main__":
    main()
