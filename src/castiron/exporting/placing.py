"""Puts a finished export where the user asked, and loses nothing that was there."""

import os
import re
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from castiron.errors import CastironError
from castiron.exporting import manifest
from castiron.exporting.machines import Machine

_EDITABLE = "main.c", "CMakeLists.txt"


def check_request(path: Path, name: str, machine: Machine) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII) or name == "ci":
        raise ValueError(f"name starts the names of C functions, so it is letters, digits and _, and not {name!r}.")
    if path.suffix == ".pt2" and machine.platform != "linux":
        raise ValueError("A .pt2 package can be exported only for Linux.")
    if path.exists() and path.is_dir() == _is_archive(path):
        raise CastironError(f"{path} is a {'folder' if path.is_dir() else 'file'}, so the export can't take its place.")


def _is_archive(path: Path) -> bool:
    return path.suffix in (".zip", ".pt2")


def move_into_place(folder: Path, files: Mapping[str, Path], path: Path) -> None:
    """`folder` has the files, and lies in a temporary folder on the same file system as `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if _is_archive(path):
        _write_zip(archive := folder.with_name("archive"), files)
        os.replace(archive, path)
    elif path.exists():
        _replace_files(path, files, folder.with_name("earlier"))
    else:
        os.rename(folder, path)


def _write_zip(path: Path, files: Mapping[str, Path]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for label, file in files.items():
            is_weights = file.suffix in (".safetensors", ".bin")  # which barely shrink
            archive.write(file, label, zipfile.ZIP_STORED if is_weights else zipfile.ZIP_DEFLATED)


def _replace_files(folder: Path, files: Mapping[str, Path], aside: Path) -> None:
    """Replaces all of an earlier export or none of it, and leaves alone whatever else is in its folder."""
    earlier: dict[str, str] = {}
    if (folder / manifest.NAME).exists():
        earlier = {manifest.NAME: "", **manifest.parse((folder / manifest.NAME).read_bytes(), folder)["files"]}
    in_the_way = [x for x in files if (folder / x).is_dir() or (x not in earlier and os.path.lexists(folder / x))]
    if (folder / "src").is_symlink() or (folder / "src").is_file():
        in_the_way.append("src")
    if in_the_way:
        raise CastironError(f"{folder / in_the_way[0]} is not from an earlier export, so castiron won't replace it.")
    moves = {folder / label: aside / label for label in earlier if (folder / label).is_file()}
    for label in _EDITABLE:
        if folder / label in moves and manifest.checksum(folder / label) != earlier[label]:
            kept = next(file for n in count(1) if not os.path.lexists(file := folder / f"{label}.{n}"))
            warnings.warn(f"{folder / label} was edited, so it is kept as {kept.name}.", stacklevel=1)
            moves[folder / label] = kept
    for parent in (folder, aside):
        (parent / "src").mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for source, place in (*moves.items(), *((file, folder / label) for label, file in files.items())):
            os.replace(source, place)
            undo.callback(os.replace, place, source)
        undo.pop_all()
