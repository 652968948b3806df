"""The cache on disk: one file an entry, named by the hash of its key.

Entries hold code that gets run. One is read only if this user or root owns it, nobody else can write it, and its
checksum, which covers its key too, is right. Any trouble with the disk is a miss, never an error.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FORMAT = "v1"
_UNFINISHED = ".part"
_ENTRY = re.compile(r"v\d+/[\w-]+/([0-9a-f]{64}|tmp\w+\.part)")  # a path inside the folder
_ABANDONED_AFTER = 3600  # seconds after which an unfinished file is taken to have lost its writer
_CHECKS_PER_LIMIT = 32  # the size is measured about this often while one limit's worth of bytes is written


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    size: int
    used: float  # when it was last read or written


def address(kind: str, key: str) -> str:
    return hashlib.sha256(f"{FORMAT}\0{kind}\0{key}".encode(errors="surrogateescape")).hexdigest()


def _checksum(name: str, data: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(data)
    return digest.digest()


def is_private(status: os.stat_result) -> bool:
    """Whether only this user, or root, can have written a file or folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@dataclass(frozen=True)
class DiskStore:
    """Any number of processes may share one: a file appears whole, by a rename, or not at all."""

    root: Path
    limit: int  # bytes; the least recently used entries are evicted first

    def _path(self, kind: str, key: str) -> Path:
        return self.root / FORMAT / kind / address(kind, key)

    def get(self, kind: str, key: str) -> bytes | None:
        path = self._path(kind, key)
        try:
            with open(path, "rb") as file:
                if not is_private(os.fstat(file.fileno())):
                    return None
                checksum, data = file.read(32), file.read()
        except OSError:
            return None
        if checksum != _checksum(path.name, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data

    def put(self, kind: str, key: str, data: bytes) -> None:
        if len(data) > self.limit:  # it would push out every other entry, and then itself
            return
        path = self._path(kind, key)
        checksum = _checksum(path.name, data)
        with contextlib.suppress(OSError):
            self.root.parent.mkdir(parents=True, exist_ok=True)
            for folder in (self.root, path.parent.parent, path.parent):
                folder.mkdir(mode=0o700, exist_ok=True)
            descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(checksum)
                    file.write(data)
                os.replace(unfinished, path)
            except BaseException:
                os.unlink(unfinished)
                raise
            # The checksum serves as a random number, so that writers need no shared count of bytes.
            if int.from_bytes(checksum[:8]) % max(self.limit // _CHECKS_PER_LIMIT, 1) <= len(data):
                self.prune(self.limit - self.limit // 8, above=self.limit)

    def entries(self) -> Iterator[Entry]:
        """The entries of every format version. Other files in the folder are never touched."""
        for path in self.root.glob("v[0-9]*/*/*"):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if _ENTRY.fullmatch("/".join(path.parts[-3:])) and stat.S_ISREG(status.st_mode):
                    yield Entry(path, path.parent.name, status.st_size, status.st_mtime)

    def prune(self, size: int, above: int = 0) -> list[Entry]:
        """Evicts down to `size` bytes, if there are more than `above`. Returns the evicted entries."""
        entries = sorted(self.entries(), key=lambda entry: entry.used)
        total = sum(entry.size for entry in entries)
        if total <= above:
            size = total
        removed = []
        for entry in entries:
            if total > size or (entry.path.suffix == _UNFINISHED and entry.used < time.time() - _ABANDONED_AFTER):
                with contextlib.suppress(OSError):
                    entry.path.unlink(missing_ok=True)  # another process may be pruning too
                    total -= entry.size
                    removed.append(entry)
        return removed
