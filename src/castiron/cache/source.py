"""A digest of castiron itself, for the keys of what it makes."""

import functools
import hashlib
import os
from pathlib import Path


@functools.cache
def own_source() -> str:
    """Hashes every source file. Each warm start pays for this, and pathlib would take three times as long."""
    root, digest = str(Path(__file__).parents[1]), hashlib.sha256()
    for folder, inner, names in os.walk(root):
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith((".py", ".c", ".h")) and name[0] != "."):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                digest.update(f"\0{folder[len(root) :]}/{name}\0".encode() + file.read())
    return digest.hexdigest()
