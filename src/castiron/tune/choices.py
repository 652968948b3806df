"""The choices file: JSON that maps the name of each site to that of a candidate."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from castiron.errors import CastironError

FORMAT = 2
_KEYS = {1: "products", 2: "choices"}  # by format


def read_choices(path: str) -> dict[str, str]:
    """A file that isn't there yet has none."""
    try:
        content = json.loads(Path(path).read_bytes())  # which takes any of the Unicode encodings
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise CastironError(f"castiron can't read the choices in {path}: {error}") from error
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int) or found not in _KEYS:
        raise CastironError(f"{path} has the format {found!r}, and this castiron reads choices of formats 1 and 2.")
    choices = content.get(_KEYS[found])
    if not isinstance(choices, dict) or not all(isinstance(name, str) for name in choices.values()):
        raise CastironError(f"In {path}, {_KEYS[found]!r} must map the name of each site to that of a candidate.")
    if found == 1:  # it differs only in two words of a matmul's plan
        old, new = r" splits=(\d+) resident=(\d+)$", r" split_k=\1 persistent=\2"
        return {site: re.sub(old, new, name) for site, name in choices.items()}
    return choices


def add_choices(path: str, choices: Mapping[str, str]) -> None:
    """Readers see the old file or the new one, and never a part of either."""
    if not choices and os.path.exists(path):
        return
    text = json.dumps({"format": FORMAT, _KEYS[FORMAT]: {**read_choices(path), **choices}}, indent=1, sort_keys=True)
    try:
        file = Path(path).resolve()  # a link stays a link
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".castiron-") as folder:
            Path(folder, "new").write_text(text + "\n", encoding="utf-8")
            os.replace(Path(folder, "new"), file)
    except OSError as error:
        if not os.path.exists(path):
            raise CastironError(f"castiron can't write the choices to {path}: {error}") from error
        logging.getLogger("castiron.tune").warning("castiron obeys %s, but can't add to it: %s", path, error)
