import subprocess
import sys
from pathlib import Path


def test_a_seeded_part_of_pytorchs_operator_samples(device):
    """In processes of their own, since importing the samples freezes PyTorch's global flags."""
    share, workers = ("0.012", "1") if device == "cpu" else ("0.03", "8")
    command = [sys.executable, "-m", "tools.operators", "--device", device, "--share", share, "--workers", workers]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-2000:]
    assert " 0 samples are right" not in run.stdout
