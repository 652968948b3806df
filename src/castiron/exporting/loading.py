"""Opens an export for `castiron.load`. It unpickles nothing and writes no file: what it unpacks stays in memory."""

import ctypes
import hashlib
import os
import platform
import shutil
import threading
import time
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedRandom
from pathlib import Path
from typing import IO, Any

from castiron.errors import CastironError
from castiron.exporting import atomic_replace, manifest
from castiron.exporting.calling import EntryPoint, Library, Session

_ASYNC, _CUDA_GRAPHS = 1, 2


class _Options(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_uint32),
        ("device", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("weights", ctypes.c_char_p),
    ]


class _Files:
    """The files of a folder or a .zip."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        if not path.exists():
            raise FileNotFoundError(f"There is no export at {path}.")
        if path.suffix == ".pt2":
            raise CastironError(f"{path} is for PyTorch's loader. castiron.load takes an exported folder or .zip.")
        if path.is_dir():
            stack.enter_context(atomic_replace.locked(path, shared=True))
        self._archive = None if path.is_dir() else stack.enter_context(zipfile.ZipFile(path))
        # An archive that someone made of the folder has the folder's name before each file's.
        names = self._archive.namelist() if self._archive else []
        starts = [name.removesuffix(manifest.NAME) for name in names if name.rpartition("/")[2] == manifest.NAME]
        if self._archive and any(member.flag_bits & 1 for member in self._archive.infolist()):
            raise CastironError(f"{path} is encrypted. Unpack it, and load the folder.")
        self._start = starts[0] if len(starts) == 1 else ""

    def open(self, name: str) -> IO[bytes]:
        try:
            return self._stack.enter_context(
                self._archive.open(self._start + name) if self._archive else open(self._path / name, "rb")
            )
        except (KeyError, FileNotFoundError):
            raise CastironError(f"{self._path} is not a whole castiron export: it has no {name}.") from None

    def in_memory(self, name: str) -> BufferedRandom:
        copy = open(os.memfd_create("castiron"), "w+b")
        shutil.copyfileobj(self.open(name), copy)
        copy.seek(0)
        return copy

    def path_of(self, name: str) -> bytes:
        if not self._archive:
            return os.fsencode(self._path / name)
        return b"/proc/self/fd/%d" % self._stack.enter_context(self.in_memory(name)).fileno()


@contextmanager
def _opened(path: Path) -> Iterator[_Files]:
    try:
        with ExitStack() as stack:
            yield _Files(path, stack)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise CastironError(f"{path} is damaged, or is not an exported folder or .zip: {error}.") from None


def _read_manifest(files: _Files, path: Path) -> dict[str, Any]:
    facts = manifest.parse(files.open(manifest.NAME).read(manifest.LARGEST), path)
    if (machine := (facts.get("platform"), facts.get("processor"))) != ("linux", platform.machine()):
        raise CastironError(f"{path} is for {machine[0]} on {machine[1]}, which this machine is not.")
    return facts


def _open_library(files: _Files, facts: dict[str, Any], path: Path) -> Library:
    """Loads a copy, since dlopen would return the old library for a path that has been exported to again."""
    image = files.in_memory(facts["library"])
    try:
        if hashlib.file_digest(image, "sha256").hexdigest() != facts["files"][facts["library"]]:
            raise OSError("its checksum is wrong, so it is damaged or was changed after the export")
        return Library(image, facts["name"])
    except OSError as error:
        image.close()
        raise CastironError(f"castiron could not load the {facts['library']} of {path}: {error}.") from None


class Model:
    """Call it as the module's forward, or call one of `entries`. Threads may do so at once.

    A model with mutable state has one copy of that, and its calls take turns. `reset` puts the state back.
    """

    def __init__(self, path: Path, threads: int, device: int, cuda_graphs: bool) -> None:
        with _opened(path) as files:
            self.manifest = facts = _read_manifest(files, path)
            try:
                self._library = library = _open_library(files, facts, path)
                weights = files.path_of(facts["weights"]) if facts["weights"] else None
                library.create(_Options(ctypes.sizeof(_Options), device, threads, weights))
                self._sessions = _Sessions(library, _ASYNC | _CUDA_GRAPHS * cuda_graphs, facts["has_state"])
                gpu = device if facts["target"] == "cuda" else None
                self.entries = {
                    entry["name"]: EntryPoint(number, entry, self._sessions.take, self._sessions.give, gpu)
                    for number, entry in enumerate(facts["entries"])
                }
                self._first = [*self.entries.values()][0].call
            except (KeyError, IndexError, TypeError, AttributeError) as error:
                raise CastironError(f"The {manifest.NAME} of {path} is damaged: {error!r}.") from None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._first(args, kwargs)

    @property
    def arch(self) -> str:
        """The architecture whose kernels run on this machine."""
        return self._library.arch()

    def swap_weights(self, path: str | os.PathLike[str]) -> None:
        """Takes the weights from a safetensors file with state_dict's names and shapes."""
        with self._sessions.swapping:
            self._library.check(self._library.function("swap_weights")(self._library.model, os.fsencode(path)))

    def reset(self) -> None:
        session = self._sessions.take()
        try:
            self._library.check(self._library.function("reset")(session.handle))
        finally:
            self._sessions.give(session)


def _while_alive(method: Callable[[], None]) -> Callable[[], None]:
    """A fork hook can't be unregistered, so it holds the model weakly."""
    weak = weakref.WeakMethod(method)

    def call() -> None:
        if alive := weak():
            alive()

    return call


class _Sessions:
    """A pool of sessions: one for each concurrent caller, or just one if the model has state. A fork waits until all
    are idle.
    """

    def __init__(self, library: Library, flags: int, has_state: bool) -> None:
        self._library, self._flags = library, flags
        self._idle, self._count = [Session(library, flags)], 1
        self._state_lock = threading.Lock() if has_state else None
        self._fork_lock, self._is_forking = (
            threading.Lock(),
            False,
        )  # or a thread calling in a loop would keep a fork waiting
        self.swapping = threading.Lock()
        self._held: list[Session] = []
        release = _while_alive(self._release)
        os.register_at_fork(before=_while_alive(self._hold), after_in_parent=release, after_in_child=release)

    def take(self) -> Session:
        if self._is_forking:
            with self._fork_lock:
                pass
        if self._state_lock:
            self._state_lock.acquire()
        try:
            return self._idle.pop()
        except IndexError:
            with self._fork_lock:
                session = Session(self._library, self._flags)
                self._count += 1
                return session

    def give(self, session: Session) -> None:
        self._idle.append(session)
        if self._state_lock:
            self._state_lock.release()

    def _hold(self) -> None:
        self._fork_lock.acquire()
        self._is_forking = True
        self.swapping.acquire()
        if self._state_lock:
            self._state_lock.acquire()
        while len(self._held) < self._count:
            try:
                self._held.append(self._idle.pop())
            except IndexError:
                time.sleep(0.001)

    def _release(self) -> None:
        self._idle += self._held
        self._held, self._is_forking = [], False
        for lock in filter(None, (self._state_lock, self.swapping, self._fork_lock)):
            lock.release()
