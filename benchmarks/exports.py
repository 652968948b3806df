#!/usr/bin/env python3
"""Measure exports on the CPU beside eager PyTorch, ONNX Runtime and AOTInductor.

    python exports.py mlp minilm

Needs onnxruntime, onnxscript and a C++ compiler; `minilm` also needs transformers, and downloads its weights. Each
export is timed in a new process with empty caches, from the module to the files. Timed rounds of calls alternate
between contenders and the median is kept. `from C` is the export's own example program, in a process of its own.
"""

import argparse
import functools
import os
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import results
import torch
from contenders import onnxruntime_session
from measure import caches_in, restart_keeping_freed_memory
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import castiron
from castiron.ir.index import product, substitute
from castiron.ir.program import Launch

ROUNDS, SECONDS_A_ROUND = 9, 0.05
EXAMPLES = Path(__file__).parents[1] / "examples"


def mlp():
    """The model, its inputs by name for each case, and its dynamic sizes."""
    model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())
    return model, [{"input": torch.randn(batch, 10)} for batch in (8, 1, 1024)], ({0: Dim("batch", min=1, max=1024)},)


def minilm():
    def sentences(batch, length):
        mask = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
        return {"input_ids": torch.randint(1000, 30000, (batch, length)) * mask, "attention_mask": mask.long()}

    example = runpy.run_path(str(EXAMPLES / "minilm/export.py"))
    return (
        example["Embedder"](),
        [sentences(2, 64), sentences(1, 16), sentences(1, 128), sentences(8, 128)],
        example["SIZES"],
    )


MODELS = {"mlp": mlp, "minilm": minilm}


def make(name):
    torch.manual_seed(0)
    model, cases, sizes = MODELS[name]()
    return model.eval(), cases, sizes


def export(name, exporter, folder):
    """Runs in a new process, and notes how long it took."""
    model, cases, sizes = make(name)
    example, start = tuple(cases[0].values()), time.perf_counter()
    if exporter == "castiron":
        castiron.export(model, example, folder / "castiron", sizes)
    elif exporter == "onnxruntime":
        torch.onnx.export(model, example, folder / "model.onnx", dynamic_shapes=sizes, dynamo=True, verbose=False)
    else:
        program = torch.export.export(model, example, dynamic_shapes=sizes)
        settings = {"freezing": True}  # which packs its weights
        torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/aoti.pt2", inductor_configs=settings)
    (folder / f"{exporter}.seconds").write_text(str(time.perf_counter() - start))


def export_apart(name, exporter, folder):
    if not (noted := folder / f"{exporter}.seconds").exists():
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | caches_in(cache) | {"TMPDIR": cache}
            subprocess.run(
                [sys.executable, __file__, name, "--export", exporter, "--keep", folder], env=env, check=True
            )
    return float(noted.read_text())


def fused_minilm():
    """A published ONNX file, whose attention ONNX Runtime's optimiser can fuse. In torch.onnx's own, it can't."""
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "bert", 12, 384, opt_level=0)
    session = onnxruntime_session(fused.model.SerializeToString(), torch.get_num_threads())

    def run(arrays):
        (hidden,) = session.run(None, arrays | {"token_type_ids": np.zeros_like(arrays["input_ids"])})
        pooled = np.einsum("bld,bl->bd", hidden, arrays["attention_mask"].astype(hidden.dtype))
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    return run


def onnx_runners(name, folder):
    """Functions of a dict of arrays. For each case, the fastest of them is the contender."""
    for threads in {1, torch.get_num_threads()}:
        yield functools.partial(onnxruntime_session(folder / "model.onnx", threads).run, None)
    if name == "minilm":
        yield fused_minilm()


def seconds(call, count):
    time.sleep(0.01)  # the last contender's threads go to sleep
    call()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def count_for(call):
    return int(SECONDS_A_ROUND / seconds(call, 1)) + 1


def from_c(folder, count):
    """The seconds of a call."""
    command = [
        folder / "castiron/model_run",
        folder / "in.safetensors",
        folder / "out.safetensors",
        "--repeat",
        str(count),
    ]
    printed = subprocess.run(
        [*command, "--threads", str(torch.get_num_threads())], env={}, capture_output=True, text=True
    )
    return float(printed.stdout.split()[0]) / 1e6


def memory_from_c(folder):
    """The most that the process has held by the end of its first run, and what it holds while it goes on."""
    pipe = folder / "pipe"  # for its outputs, to tell when that is
    pipe.unlink(missing_ok=True)
    os.mkfifo(pipe)
    with subprocess.Popen(
        [folder / "castiron/model_run", folder / "in.safetensors", pipe, "--repeat", "999999999"]
    ) as child:
        pipe.read_bytes()
        status = Path(f"/proc/{child.pid}/status").read_text()
        child.kill()
    return [int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 for field in ("VmHWM", "VmRSS")]


def plan(model, inputs, sizes):
    """The Program that an export runs for each call."""
    from castiron.exporting.capture import capture
    from castiron.exporting.tracing import trace
    from castiron.options import Options
    from castiron.pipeline import compile_frozen
    from castiron.targets.cpu.features import host_target

    (entry,), _ = capture(trace(model, tuple(inputs.values()), None, sizes), Options(libraries=False), host_target())
    weights = {argument for argument, source in enumerate(entry.sources) if source >= 0}
    return compile_frozen(entry.graph, weights, Options(libraries=False), {"cpu": host_target()})[1]


def workspace_bytes(program, inputs):
    first = min(binding.argument for binding in program.bindings)
    sizes = {x.symbol: [*inputs.values()][x.argument - first].shape[x.dim] for x in program.bindings}
    workspaces = {buffer.within[0] for buffer in program.buffers if buffer.within}
    return sum(substitute(product(program.buffers[n].shape), sizes) for n in workspaces)


def first_output(result):
    return torch.as_tensor(pytree.tree_leaves(dict(result) if isinstance(result, dict) else result)[0])


def compare(folder, inputs, model, ours, aoti, runners):
    tensors, arrays = tuple(inputs.values()), {name: tensor.numpy() for name, tensor in inputs.items()}
    in_order = tuple(arrays.values())
    trials = [functools.partial(runner, arrays) for runner in runners]
    fastest = min(trials, key=lambda trial: min(seconds(trial, count_for(trial)) for _ in range(3)))
    calls = {
        "eager": lambda: model(*tensors),
        "onnxruntime": fastest,
        "aotinductor": lambda: aoti(*tensors),
        "castiron.load, NumPy": lambda: ours(*in_order),
        "castiron.load, torch": lambda: ours(*tensors),
    }
    expected = first_output(calls["eager"]())
    for call in calls.values():
        torch.testing.assert_close(first_output(call()), expected, atol=1e-5, rtol=1e-4)
    counts = {name: count_for(call) for name, call in calls.items()}
    count = int(SECONDS_A_ROUND / from_c(folder, 2)) + 1
    rounds = [
        [*(seconds(call, counts[name]) for name, call in calls.items()), from_c(folder, count)] for _ in range(ROUNDS)
    ]
    times = dict(zip([*calls, "castiron from C"], map(statistics.median, zip(*rounds, strict=True)), strict=True))
    peers = ("eager", "onnxruntime", "aotinductor")
    speedups = {name: {peer: times[peer] / taken for peer in peers} for name, taken in times.items()}
    for name, taken in times.items():
        ratios = "  ".join(f"{ratio:6.2f}x {peer}" for peer, ratio in speedups[name].items())
        print(f"  {name:22}{taken * 1e6:12.2f} us  {ratios}", flush=True)
    return {"times": times, "speedups": {name: x for name, x in speedups.items() if name not in peers}}


def measure(name, folder, kept):
    taken = {exporter: export_apart(name, exporter, folder) for exporter in ("castiron", "aotinductor", "onnxruntime")}
    model, cases, sizes = make(name)
    ours, aoti = castiron.load(folder / "castiron"), torch._inductor.aoti_load_package(f"{folder}/aoti.pt2")
    library, weights = ((folder / "castiron" / file).stat().st_size for file in ("libmodel.so", "model.safetensors"))
    program = plan(model, cases[0], sizes)
    launches = sum(isinstance(step, Launch) for step in program.steps)
    kept.add({"model": name, "launches": launches, "library": library, "weights": weights, "export": taken})
    print(f"{name}: {launches} launches a call, on {ours.arch}")
    print(f"files: library {library / 1e3:.0f} kB, weights {weights / 1e6:.1f} MB")
    print("export: " + ", ".join(f"{exporter} {x:.1f} s" for exporter, x in taken.items()))
    runners = list(onnx_runners(name, folder))
    for inputs in cases:
        save_file(inputs, folder / "in.safetensors")
        (peak, held), workspace = memory_from_c(folder), workspace_bytes(program, inputs)
        shape = list(next(iter(inputs.values())).shape)
        print(f"inputs of {shape}: workspace {workspace / 1e6:.1f} MB,", end=" ")
        print(f"the C process holds {held / 1e6:.1f} MB, and {peak / 1e6:.1f} MB at most")
        row = {"model": name, "shape": shape, "overhead": peak - weights - workspace}
        kept.add(row | compare(folder, inputs, model, ours, aoti, runners))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--keep", type=Path, help="a folder for the exports; those that it has are not made again")
    parser.add_argument("--export", help=argparse.SUPPRESS)
    results.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.export:
        export(arguments.models[0], arguments.export, arguments.keep)
        return
    restart_keeping_freed_memory()
    kept = results.Results(arguments, "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            (folder := (arguments.keep or Path(scratch)).absolute() / name).mkdir(parents=True, exist_ok=True)
            measure(name, folder, kept)


if __name__ == "__main__":
    main()
