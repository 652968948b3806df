"""Atomically replaces many files of a folder, so that even a kill leaves all the old ones or all the new.

Each file first becomes a symlink that goes through one shared symlink to a folder of hard links to the old files.
Repointing the shared link switches them all at once. Then each becomes a plain file again.
"""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

_WORK = ".castiron-switch"
_OLD, _NEW, _NOW = "earlier", "export", "now"


@contextmanager
def locked(folder: Path, shared: bool = False) -> Iterator[None]:
    """Readers share the lock, so that none reads some files before a switch and the rest after it."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(handle, fcntl.LOCK_UN)  # a forked child may have the handle too
        os.close(handle)


def link_to(file: Path, name: Path) -> None:
    name.parent.mkdir(exist_ok=True)
    os.symlink(file.resolve(), name) if file.is_symlink() else os.link(file, name)


def _point(link: Path, target: str, work: Path) -> None:
    (spare := work / "link").unlink(missing_ok=True)
    os.symlink(target, spare)
    os.replace(spare, link)


def _switch(folder: Path, labels: Collection[str], side: str) -> None:
    work = folder / _WORK
    for label in labels:
        (file := folder / label).parent.mkdir(exist_ok=True)
        _point(file, "../" * label.count("/") + f"{_WORK}/{_NOW}/{label}", work)
    _point(work / _NOW, side, work)
    _settle(folder)


def _settle(folder: Path) -> None:
    for file in (*folder.iterdir(), *folder.glob("src/*")):
        if file.is_symlink() and _WORK in file.readlink().parts:
            side = (folder / _WORK / _NOW).resolve()
            if (source := side / file.relative_to(folder)).exists():
                (spare := side / ".file").unlink(missing_ok=True)
                link_to(source, spare)
                os.replace(spare, file)
            else:
                file.unlink()


def finish(folder: Path) -> None:
    """Clears up after a switch, or after one that was killed. Hold the lock."""
    _settle(folder)
    shutil.rmtree(folder / _WORK, ignore_errors=True)


def switch(folder: Path, old: Collection[str], new: Collection[str], source: Path) -> None:
    """`source` has the new files, and is used up. Hold the lock. After an exception the folder has the old ones."""
    work, labels = folder / _WORK, sorted({*old, *new})
    (work / _OLD).mkdir(parents=True)
    try:
        for label in old:
            link_to(folder / label, work / _OLD / label)
        os.rename(source, work / _NEW)
        _point(work / _NOW, _OLD, work)
        try:
            _switch(folder, labels, _NEW)
        except BaseException:
            _switch(folder, labels, _OLD)
            raise
    finally:
        finish(folder)
