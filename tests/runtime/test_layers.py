"""The C files of each runtime form layers: no file calls, directly or through others, one that calls it."""

import shutil
import subprocess
from graphlib import CycleError, TopologicalSorter

import pytest

from castiron.exporting.compiler import FIXED_FILES, RUNTIME

pytestmark = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("nm")), reason="needs cc and nm")
EXPORT = [file for file in FIXED_FILES if file.suffix == ".c"]


def dependencies(sources, folder, *flags):
    """For each file, the others that define a symbol which it uses."""
    subprocess.run(["cc", "-std=gnu11", "-w", f"-I{RUNTIME}", *flags, "-c", *sources], cwd=folder, check=True)
    owners, uses = {}, {source.stem: set() for source in sources}
    for name in uses:
        for line in subprocess.check_output(["nm", "-gP", folder / f"{name}.o"], text=True).splitlines():
            symbol, kind, *_ = line.split()
            if kind == "U":
                uses[name].add(symbol)
            else:
                owners[symbol] = name
    return {name: {owners[symbol] for symbol in used if symbol in owners} for name, used in uses.items()}


@pytest.mark.parametrize(
    "sources, flags",
    [(EXPORT, ["-DCI_ON_GPU=0"]), (EXPORT, ["-DCI_ON_GPU=1"]), (sorted(RUNTIME.glob("*.c")), [])],
    ids=["export for a CPU", "export for a GPU", "binding to PyTorch"],
)
def test_the_files_form_no_cycle(sources, flags, tmp_path):
    graph = dependencies(sources, tmp_path, *flags)
    assert "driver" in graph["core"]  # so nm's output was understood
    TopologicalSorter(graph).prepare()


def test_a_cycle_would_be_seen(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / f"{name}.c").write_text(f"void {other}(void);\nvoid {name}(void) {{ {other}(); }}\n")
    with pytest.raises(CycleError):
        TopologicalSorter(dependencies(sorted(tmp_path.glob("*.c")), tmp_path)).prepare()
