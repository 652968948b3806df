"""The compilers and runtimes that are compared, each as a function that runs a workload once."""

import functools
import hashlib
import itertools
import types
from collections.abc import Callable
from pathlib import Path

import torch
import torch._inductor.config as inductor_config
from workloads import Job

COMPILERS = {
    "castiron": {"backend": "castiron"},
    "castiron-graphs": {"backend": "castiron", "mode": "reduce-overhead"},
    "castiron-tuned": {"backend": "castiron", "mode": "max-autotune-no-cudagraphs"},
    "castiron-max": {"backend": "castiron", "mode": "max-autotune"},
    "castiron-frozen": {"backend": "castiron", "options": {"freeze": True}},
    "inductor": {"backend": "inductor"},
    "inductor-graphs": {"mode": "reduce-overhead"},
    "inductor-tuned": {"mode": "max-autotune-no-cudagraphs"},
    "inductor-max": {"mode": "max-autotune"},
    "inductor-frozen": {"options": {"cpp_wrapper": True, "max_autotune": True}},
    "inductor-frozen-untuned": {"options": {"cpp_wrapper": True}},
}


def runner(job: Job, **settings) -> Callable:
    """Runs the job under torch.compile with these settings, or eagerly with none."""
    fn = job.fn
    if settings:  # a copy of the code object keeps each contender's Dynamo cache apart
        fn = types.FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
        fn = torch.compile(fn, **settings)

    def run():
        with torch.set_grad_enabled(bool(job.wrt)):
            out = fn(*job.args)
        return (out, *torch.autograd.grad(out, job.wrt)) if job.wrt else out

    return run


def frozen_inductor_runner(job: Job, **settings) -> Callable:
    """Dynamo reads `freezing` too, so it can't be an option. It is set for the calls that warm up, and may compile."""
    run, calls = runner(job, **settings), itertools.count()

    def frozen():
        if next(calls) >= 3:
            return run()
        with inductor_config.patch(freezing=not job.wrt):
            return run()

    return frozen


def onnx_file(job: Job, folder: Path) -> str:
    """Exports the job once. The file is named by eager's result, so a change to the workload makes a new one."""

    class Program(torch.nn.Module):
        def forward(self, *args):
            return job.fn(*args)

    digest, out = hashlib.sha256(torch.__version__.encode()), runner(job)()
    for tensor in (*job.args, *(out if isinstance(out, tuple) else (out,))):
        digest.update(torch.as_tensor(tensor).numpy().tobytes())
    path = folder / f"{digest.hexdigest()[:16]}.onnx"
    if not path.exists():
        with torch.no_grad():
            program = torch.onnx.export(Program().eval(), job.args, dynamo=True, verbose=False)
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(program.model_proto.SerializeToString())
        partial.replace(path)
    return str(path)


def onnxruntime_session(model, threads: int):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
    return onnxruntime.InferenceSession(model, options)


def onnxruntime_runner(model: str, arrays: list) -> Callable:
    session = onnxruntime_session(model, torch.get_num_threads())
    feed = {slot.name: array for slot, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: tuple(map(torch.from_numpy, session.run(None, feed)))


def openvino_runner(model: str, arrays: list) -> Callable:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: tuple(map(torch.from_numpy, request.infer(arrays, True, True).to_tuple()))


RUNTIMES = {"onnxruntime": onnxruntime_runner, "openvino": openvino_runner}
CONTENDERS = [*COMPILERS, *RUNTIMES]


def applies(contender: str, job: Job, device: str) -> bool:
    """The ONNX runtimes are peers for CPU inference that mutates nothing."""
    return contender not in RUNTIMES or (device == "cpu" and not job.wrt and not job.stateful)


def contender_runner(contender: str, job: Job, onnx_folder: Path) -> Callable:
    """Compiles on its first call."""
    if contender in RUNTIMES:
        built = functools.cache(lambda: RUNTIMES[contender](onnx_file(job, onnx_folder), [x.numpy() for x in job.args]))
        return lambda: built()()
    if contender.startswith("castiron"):
        import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)
    make = frozen_inductor_runner if contender.startswith("inductor-frozen") else runner
    return make(job, **COMPILERS[contender])
