#!/usr/bin/env python3
"""Time how long a fresh process waits for its first result, and how compiling grows with a model's depth.

    python start.py warm tiny_mlp bert_infer    the first call with a filled cache, beside aot_eager and Inductor
    python start.py layers 3 30                 castiron's own stages for so many decoder layers, with an empty cache

Each figure comes from a process of its own, in which PyTorch is imported and the model built before the clock starts.
`saved` loads a file from PyTorch's `aot_compile`. It is for workloads that only call one module.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import results
import torch
from contenders import runner
from measure import caches_in, seconds
from workloads import WORKLOADS, DecoderLayer

import castiron

CONTENDERS = ("aot_eager", "castiron", "saved", "inductor")


def call_module(module, *args):
    return module(*args)[0]


def saved_runner(job, path: Path):
    """The first process compiles and saves. The others load."""
    held = [cell.cell_contents for cell in job.fn.__closure__ or ()]
    if job.wrt or len(held) != 1 or not isinstance(held[0], torch.nn.Module):
        return None
    args = (held[0], *job.args)

    @torch.no_grad()
    def run():
        if path.exists():
            with open(path, "rb") as file:
                return torch.compiler.load_compiled_function(file)(*args)
        with torch._dynamo.config.patch(enable_aot_compile=True):
            # Hugging Face's models have guards that PyTorch can't save.
            options = {"guard_filter_fn": torch.compiler.keep_portable_guards_unsafe}
            compiled = torch.compile(call_module, backend="castiron", fullgraph=True, options=options)
            return compiled.aot_compile((args, {})).save_compiled_function(str(path))

    return run


def first_call(name: str, contender: str, device: str, folder: str) -> float | None:
    torch._dynamo.config.capture_scalar_outputs = torch._dynamo.config.capture_dynamic_output_shape_ops = True
    job = WORKLOADS[name][1](device)
    runner(job)()

    def compile_and_call():
        if contender == "castiron":
            import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)
        runner(job, backend=contender, fullgraph=True)()

    if (run := saved_runner(job, Path(folder, "saved")) if contender == "saved" else compile_and_call) is None:
        return None
    return seconds(run, device)


@torch.no_grad()
def compile_layers(depth: int, device: str) -> dict:
    with torch.device(device):
        layers = [DecoderLayer(256, 768, 4, 2, 64) for _ in range(depth)]
        args = torch.randn(1, 256), torch.tensor([5]), *torch.randn(2, 1, 64), torch.ones(1, 64, dtype=torch.bool)

    def fn(x, *rest):
        for layer in layers:
            x = layer(x, *rest)
        return x

    castiron.explain(torch.neg, args[0])  # pays for the imports and the runtime
    report = castiron.explain(fn, *args, fullgraph=True)
    own = sum(spent for stage, spent in report.compile_seconds.items() if not stage.startswith("tracing"))
    return {"own": own, "tracing": sum(report.compile_seconds.values()) - own, "kernels": len(report.kernels)}


def in_new_process(folder: str, function, *args):
    command = [sys.executable, sys.argv[0], "--child", json.dumps([function.__name__, *args])]
    done = subprocess.run(command, env=os.environ | caches_in(folder), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{function.__name__}{args} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def warm(name: str, options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as scratch:

        def once(contender: str) -> float | None:
            return in_new_process(scratch, first_call, name, contender, options.device, scratch)

        ready = [x for x in options.contenders.split(",") if x == "aot_eager" or once(x) is not None]
        rounds = [[once(contender) for contender in ready] for _ in range(options.rounds)]
    times = dict(zip(ready, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print(f"{name:16}", *(f"{x} {spent:.2f} s " for x, spent in times.items()), flush=True)
    return {"workload": name, "times": times}


def layers(depth: str, options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        found = in_new_process(scratch, compile_layers, int(depth), options.device)
    print(f"{depth:>4} layers:", "castiron {own:.2f} s, PyTorch {tracing:.2f} s, {kernels} kernels".format(**found))
    return {"layers": int(depth), **found}


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        function, *args = json.loads(sys.argv[2])
        print(json.dumps(globals()[function](*args)))
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["warm", "layers"])
    parser.add_argument("names", nargs="+", help="workloads, or numbers of layers")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--with", dest="contenders", default=",".join(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many processes is shown")
    results.add_arguments(parser)
    options = parser.parse_args()
    kept = results.Results(options, options.device)
    for name in options.names:
        kept.add((warm if options.what == "warm" else layers)(name, options))


if __name__ == "__main__":
    main()
