"""manifest.json: what an export holds. A reader accepts only the versions that it knows."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from castiron.errors import CastironError

NAME = "manifest.json"
FORMAT, VERSION = "castiron", 1
LARGEST = 16 << 20
_INSIDE = re.compile(r"(src/)?\w[\w.]*", re.ASCII)


def checksum(file: Path) -> str:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()


def parse(text: bytes, where: object) -> dict[str, Any]:
    """The files that it names are certain to lie inside the export."""
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError):
        raise CastironError(f"The {NAME} of {where} is damaged: it is not JSON.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CastironError(f"{where} is not a castiron export: its {NAME} is something else's.")
    if (version := manifest.get("format_version")) != VERSION:
        raise CastironError(
            f"{where} has format version {version!r}, and this castiron reads version {VERSION}. Upgrade castiron."
        )
    files = manifest.get("files")
    if not isinstance(files, dict) or not all(map(_INSIDE.fullmatch, files)):
        raise CastironError(f"The {NAME} of {where} is damaged: it names files outside the export.")
    if manifest.get("library") not in [*files] or manifest.get("weights") not in [None, *files]:
        raise CastironError(f"The {NAME} of {where} is damaged: it has no checksum of its library or its weights.")
    return manifest
