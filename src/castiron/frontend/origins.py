"""Finds the user's source line for a node."""

import functools
import os
import re
from pathlib import Path

import torch

from castiron.ir.graph import Origin

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n?(?!\s*File ")(.*)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_IN_PYTORCH = re.compile(rf"^{re.escape(_PYTORCH)}|-packages[/\\]torch[/\\]")
_REPORTS = str(Path(__file__).parents[1] / "reports") + os.sep  # they call the user's function from one of their own


@functools.lru_cache(4096)
def _innermost(stack: str) -> tuple[str, int, str]:
    frames = [frame for frame in _FRAME.findall(stack) if not frame[0].startswith(_REPORTS)]
    if not frames:
        return "", 0, ""
    file, line, code = next((frame for frame in reversed(frames) if not frame[0].startswith(_PYTORCH)), frames[-1])
    return file, int(line), code.strip()


def users_frames(stack: str) -> list[tuple[str, int, str]]:
    """The frames outside PyTorch, wherever it was installed when the stack was recorded."""
    return [
        (file, int(line), code.strip()) for file, line, code in _FRAME.findall(stack) if not _IN_PYTORCH.search(file)
    ]


def is_the_users_own(node: torch.fx.Node) -> bool:
    """Whether the user's line calls this very function, and not an operator of which it is a part."""
    return any(source is node.target for _, source in node.meta.get("source_fn_stack", [])[-1:])


def origin_of(node: torch.fx.Node) -> Origin:
    return Origin(str(node.target), *_innermost(node.meta.get("stack_trace") or ""))
