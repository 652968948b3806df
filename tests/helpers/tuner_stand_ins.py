"""Lets the tuner search with no GPU."""

from castiron.backends.cuda import CudaBackend
from castiron.tune import search


def tune_without_a_gpu(monkeypatch, tmp_path, executable, bench):
    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "_BUDGET", float("inf"))
    monkeypatch.setattr(CudaBackend, "can_time", lambda backend, device: True)
    monkeypatch.setattr(search, "Executable", executable)
    monkeypatch.setattr(search, "Bench", bench)
    monkeypatch.setattr(CudaBackend, "compile_exactly", lambda *args: None)


def inputs_of(program):
    return [program.buffers[program.inputs[argument]] for argument in sorted(program.inputs)]
