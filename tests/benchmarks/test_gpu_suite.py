"""The script that runs everything on a GPU must keep going, and leave nothing running there."""

import fcntl
import runpy
from pathlib import Path

suite = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu_suite.py"))

LEAVES_A_CHILD = """
import fcntl, os, sys, time
held = open(sys.argv[1], "w")
fcntl.flock(held, fcntl.LOCK_EX)
time.sleep(0 if os.fork() else 1000)
"""


def test_stages_go_on_after_a_failure_and_after_a_limit(tmp_path):
    (tmp_path / "parent.py").write_text(LEAVES_A_CHILD)
    commands = {
        "failing": (200, "-c 1/0"),
        "hanging": (0.1, "-c __import__('time').sleep(1000)"),
        "forking": (200, "{out}/parent.py {out}/lock"),
        "last": (200, "-c print('on-{device}')"),
    }
    stages = {name: suite["Stage"]("first", *command) for name, command in commands.items()}
    assert not suite["run_all"](stages, tmp_path, "cpu", 1000)
    assert not suite["run_all"]({"late": stages["last"]}, tmp_path, "cpu", 0)
    assert [line.partition(",")[0] for line in (tmp_path / "summary.txt").read_text().splitlines()] == [
        "failing: failed with exit code 1",
        "hanging: stopped at its limit",
        "forking: finished",
        "last: finished",
        "late: not started: no time left",
    ]
    assert all(words in (tmp_path / "log.txt").read_text() for words in ("ZeroDivisionError", "\non-cpu\n"))
    with open(tmp_path / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # which the child held
