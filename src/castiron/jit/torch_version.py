"""Checks that castiron supports the installed PyTorch. It imports none of PyTorch's private modules."""

import functools
import hashlib
import os
import subprocess
import sys

import torch

from castiron.cache.source import own_source
from castiron.cache.store import open_store
from castiron.compat.private_names import missing_names
from castiron.compat.workarounds import NEWEST, OLDEST, release
from castiron.errors import SetupError
from castiron.jit.machine import check_tools

# These would change what the self-check tests.
_SETTINGS = ("CASTIRON_STRICT", "CASTIRON_DUMP", "TORCHDYNAMO_", "TORCH_COMPILE_")


def check_torch() -> None:
    """Call this before importing the rest of the compiler, which leans on private parts of PyTorch."""
    oldest, newest = ("{}.{}".format(*each) for each in (OLDEST, NEWEST))
    if release() < OLDEST:
        raise SetupError(
            f"castiron needs PyTorch {oldest} or later, and this is {torch.__version__}. "
            f"Install one that it works with: pip install 'torch=={newest}.*'"
        )
    if release() > NEWEST:
        problems = [f"it has no {name}" for name in missing_names()] or _failures(str(torch.__version__))
        if problems:
            raise SetupError(
                f"castiron was tested with PyTorch {oldest} to {newest}, and {torch.__version__} fails its self-check: "
                f"{'; '.join(problems[:5])}. Upgrade castiron, or: pip install 'torch=={newest}.*'"
            )


@functools.cache
def _failures(version: str) -> list[str]:
    """Runs the self-check in a subprocess, since reproducers reset Dynamo and may crash. Only a pass is cached."""
    key = hashlib.sha256(repr((version, torch.version.git_version, sys.version, own_source())).encode()).hexdigest()
    if (store := open_store()) and store.get("selfcheck", key):
        return []
    check_tools({"cpu"})
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", "-m", "castiron.selfcheck"]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        return done.stdout.splitlines() or done.stderr.splitlines()[-1:] or [f"it ended with code {done.returncode}"]
    if store:
        store.put("selfcheck", key, b"passed")
    return []
