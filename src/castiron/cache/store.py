"""The cache that the environment asks for."""

import functools
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from castiron.cache.disk import DiskStore, is_private
from castiron.errors import SetupError
from castiron.targets.binary import Store

DEFAULT_LIMIT = "4G"


def parse_size(text: str) -> int:
    """Bytes from text such as 500M or 1.5G."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    if not found:
        raise ValueError(f"{text!r} is not a size. Write a number of bytes, or one such as 500M or 2G.")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


def cache_folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "castiron")
    return Path(os.path.expanduser(os.environ.get("CASTIRON_CACHE_DIR") or default)).absolute()


def disk_store() -> DiskStore:
    try:
        limit = parse_size(os.environ.get("CASTIRON_CACHE_LIMIT") or DEFAULT_LIMIT)
    except ValueError as error:
        raise SetupError(f"CASTIRON_CACHE_LIMIT: {error}") from None
    return DiskStore(cache_folder(), limit)


def refusal(folder: Path) -> str | None:
    """Why a folder can't be trusted with code, if it can't."""
    try:
        if is_private(folder.stat()):
            return None
    except OSError:
        return None  # it will be made private, or never be read
    return (
        f"castiron refuses the cache folder {folder}, because other users can write to it and it holds code that gets "
        "run. Make it your own with mode 700, or set CASTIRON_CACHE_DIR to another."
    )


@dataclass(frozen=True)
class _Layers:
    near: Store
    far: Store

    def get(self, kind: str, key: str) -> bytes | None:
        data = self.near.get(kind, key)
        if data is None and (data := self.far.get(kind, key)) is not None:
            self.near.put(kind, key, data)
        return data

    def put(self, kind: str, key: str, data: bytes) -> None:
        self.near.put(kind, key, data)
        self.far.put(kind, key, data)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)  # Python forgets its own record whenever a filter changes


@functools.cache
def _remote(url: str, secret: str) -> Store | None:
    """There is one for each server, so that a failure is paid for once."""
    if not secret:
        _warn_once(
            "castiron ignores CASTIRON_REMOTE_CACHE until CASTIRON_REMOTE_CACHE_KEY holds a secret to sign with."
        )
        return None
    from castiron.cache.remote import RedisStore

    return RedisStore(url, os.fsencode(secret))


def open_store() -> Store | None:
    """The folder on disk, in front of the shared server if there is one. None if neither can be used."""
    disk, url = disk_store(), os.environ.get("CASTIRON_REMOTE_CACHE")
    remote = _remote(url, os.environ.get("CASTIRON_REMOTE_CACHE_KEY", "")) if url else None
    if reason := refusal(disk.root):
        _warn_once(reason)
        return remote
    return _Layers(disk, remote) if remote else disk
