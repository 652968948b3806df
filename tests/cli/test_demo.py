"""`castiron demo`."""

import os
import subprocess
import sys


def test_demo_agrees_with_eager(device):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-m", "castiron.cli", "demo", "--device", device], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "The results agree" in done.stdout, done.stderr
