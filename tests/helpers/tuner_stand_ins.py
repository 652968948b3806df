"""Lets the tuner search with no GPU."""

from castiron.tune import search


def tune_without_a_gpu(monkeypatch, tmp_path, executable, bench):
    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "_BUDGET", float("inf"))
    monkeypatch.setattr(search, "_runs_here", lambda site: True)
    for name, stand_in in (("Executable", executable), ("Bench", bench), ("_compile", lambda *args: None)):
        monkeypatch.setattr(search, name, stand_in)


def inputs_of(program):
    return [program.buffers[program.inputs[argument]] for argument in sorted(program.inputs)]
