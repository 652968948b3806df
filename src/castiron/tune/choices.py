"""The file in which choices are pinned: JSON that maps the name of each site to that of its plan."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from castiron.errors import CastironError

FORMAT = 1


def read_choices(path: str) -> dict[str, str]:
    """A file that isn't there yet has none."""
    try:
        content = json.loads(Path(path).read_bytes())  # which takes any of the Unicode encodings
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise CastironError(f"castiron can't read the choices in {path}: {error}") from error
    found = content.get("format") if isinstance(content, dict) else None
    if found != FORMAT:
        raise CastironError(f"{path} has the format {found!r}, and this castiron reads choices of format {FORMAT}.")
    products = content.get("products")
    if not isinstance(products, dict) or not all(isinstance(plan, str) for plan in products.values()):
        raise CastironError(f"In {path}, 'products' must map the name of each product to that of a plan.")
    return products


def add_choices(path: str, choices: Mapping[str, str]) -> None:
    """Readers see the old file or the new one, and never a part of either."""
    if not choices and os.path.exists(path):  # a file that settles everything may be read-only
        return
    text = json.dumps({"format": FORMAT, "products": {**read_choices(path), **choices}}, indent=1, sort_keys=True)
    try:
        file = Path(path).resolve()  # a link stays a link
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".castiron-") as folder:
            Path(folder, "new").write_text(text + "\n", encoding="utf-8")
            os.replace(Path(folder, "new"), file)
    except OSError as error:
        raise CastironError(f"castiron can't write the choices to {path}: {error}") from error
