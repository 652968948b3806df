"""Lets the tuner search with no GPU."""

from castiron.tune import products, search


def tune_without_a_card(monkeypatch, tmp_path, executable, bench):
    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(search, "_BUDGET", float("inf"))
    monkeypatch.setattr(products, "_can_time", lambda site: True)
    for name, stand_in in (("Executable", executable), ("Bench", bench), ("try_kernels", lambda *args: None)):
        monkeypatch.setattr(search, name, stand_in)
