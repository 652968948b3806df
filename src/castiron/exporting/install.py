"""Moves a finished export to the path that the user gave, without destroying anything else that is there."""

import hashlib
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from castiron.errors import CastironError
from castiron.exporting import atomic_replace, manifest
from castiron.exporting.machines import Machine

# A library, a header or a function of one of these names would hide the system's own.
_TAKEN = frozenset(
    "c m dl rt cuda ci va cnd mtx thrd pthread sem timer epoll memfd alloca assert complex ctype dlfcn endian errno "
    "features fenv float inttypes limits locale malloc math sched setjmp signal stdarg stdbool stddef stdint stdio "
    "stdlib string strings threads time unistd wchar windows".split()
)
# The members of a .pt2 that its manifest doesn't list. The loader's own packages have more.
_PACKAGING = re.compile(
    r"model/(archive_format|archive_version|byteorder|\.data/version|data/aotinductor/model/model\.wrapper(\.cpp|\.so|_metadata\.json))"
)


def check_request(path: Path, name: str, machine: Machine) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise ValueError(f"name starts the names of C functions, so it is letters, digits and _, and not {name!r}.")
    if name in _TAKEN:
        raise ValueError(f"C already has a library, a header or functions with the name {name!r}. Choose another.")
    if path.suffix == ".pt2" and machine.platform != "linux":
        raise ValueError("A .pt2 package can be exported only for Linux.")
    if path.exists() and path.is_dir() == _is_archive(path):
        raise CastironError(f"{path} is a {'folder' if path.is_dir() else 'file'}, so the export can't take its place.")
    if _is_archive(path):
        _require_own_archive(path)
    elif (earlier := _earlier(path)) and earlier.get("name") != name:
        raise CastironError(f"A folder holds one export, and {path} has {earlier.get('name')!r}. Export to another.")


def _earlier(folder: Path) -> dict[str, Any] | None:
    """The manifest of the export that a folder holds."""
    file = folder / manifest.NAME
    return manifest.parse(file.read_bytes(), folder) if file.exists() else None


def _is_archive(path: Path) -> bool:
    return path.suffix in (".zip", ".pt2")


def _require_own_archive(path: Path) -> None:
    """An existing archive may be replaced only if it is empty, or is an unmodified export."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    is_package = path.suffix == ".pt2"
    try:
        with zipfile.ZipFile(path) as archive:
            own = "model/extra/" * is_package + manifest.NAME
            checksums = manifest.parse(archive.open(own).read(manifest.LARGEST), path)["files"]
            listed = (x for x in archive.namelist() if x != own and not (is_package and _PACKAGING.fullmatch(x)))
            for name in listed:
                label = name.removeprefix("model/data/aotinductor/model/" * is_package)
                if hashlib.file_digest(archive.open(name), "sha256").hexdigest() != checksums.get(label):  # type: ignore[call-overload]
                    cause = f"its {name} was added or changed"
                    break
            else:
                return
    except (CastironError, KeyError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        cause = "it is not an export of castiron's"
    raise CastironError(f"castiron won't replace {path}: {cause}. Delete it, or export to another path.")


def move_into_place(folder: Path, files: Mapping[str, Path], path: Path) -> None:
    """`folder` has the files, and lies in a temporary folder on the same file system as `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if _is_archive(path):
        _write_zip(archive := folder.with_name("archive"), files)
        _require_own_archive(path)  # again, since an export takes a while
        os.replace(archive, path)
    elif path.exists():
        with atomic_replace.locked(path):
            atomic_replace.finish(path)
            _replace_files(path, files, folder)
    else:
        os.rename(folder, path)


def _write_zip(path: Path, files: Mapping[str, Path]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for label, file in files.items():
            is_weights = file.suffix in (".safetensors", ".bin")  # which barely shrink
            archive.write(file, label, zipfile.ZIP_STORED if is_weights else zipfile.ZIP_DEFLATED)


def _replace_files(folder: Path, files: Mapping[str, Path], source: Path) -> None:
    """Replaces all of an earlier export or none of it, and leaves alone whatever else is in its folder."""
    facts = _earlier(folder)
    earlier: dict[str, str | None] = {manifest.NAME: None, **facts["files"]} if facts else {}
    in_the_way = [x for x in files if (folder / x).is_dir() or (x not in earlier and os.path.lexists(folder / x))]
    if (folder / "src").is_symlink() or (folder / "src").is_file():
        in_the_way.append("src")
    if in_the_way:
        raise CastironError(f"{folder / in_the_way[0]} is not from an earlier export, so castiron won't replace it.")
    old = [label for label in earlier if (folder / label).is_file()]
    for label in old:
        if earlier[label] and manifest.checksum(folder / label) != earlier[label]:
            kept = next(file for n in count(1) if not os.path.lexists(file := folder / f"{label}.old{n}"))
            warnings.warn(f"{folder / label} was changed, so it is kept as {kept.name}.", stacklevel=1)
            atomic_replace.link_to(folder / label, kept)
    atomic_replace.switch(folder, old, files, source)
