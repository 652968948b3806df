"""The folder on disk, and the command that looks after it."""

import errno
import multiprocessing
import os

import pytest

from castiron.cache.disk import DiskStore
from castiron.cache.store import disk_store, open_store, parse_size
from castiron.cli import main
from castiron.errors import SetupError


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path / "a folder" / "cache"))
    return disk_store()


def only_file(store):
    (entry,) = store.entries()
    return entry.path


def test_any_text_is_a_key_and_the_folder_is_private(store):
    keys = ["", "../../escape", "a\0b", "é" * 1000]
    for key in keys:
        store.put("kernel", key, key.encode())
    assert [store.get("kernel", key) for key in keys] == [key.encode() for key in keys]
    assert store.get("other", "") is None
    assert not any(path.stat().st_mode & 0o077 for path in (store.root, *store.root.rglob("*")))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_can_be_written_again(store, damage):
    store.put("kernel", "key", b"code")
    only_file(store).write_bytes(damage(only_file(store).read_bytes()))
    assert store.get("kernel", "key") is None
    store.put("kernel", "key", b"code")
    assert store.get("kernel", "key") == b"code"


def test_an_entry_under_another_name_is_a_miss(store):
    store.put("kernel", "one", b"1")
    one = only_file(store)
    store.put("kernel", "two", b"2")
    one.rename(next(entry.path for entry in store.entries() if entry.path != one))
    assert store.get("kernel", "two") is None


def test_an_entry_that_others_can_write_is_a_miss(store):
    store.put("kernel", "key", b"code")
    only_file(store).chmod(0o666)
    assert store.get("kernel", "key") is None


def test_a_folder_that_others_can_write_is_refused(store, capsys):
    store.put("kernel", "key", b"code")
    store.root.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert open_store() is None
    assert main(["cache"]) == 2 and "other users can write" in capsys.readouterr().err


@pytest.mark.parametrize("step", ["os.replace", "tempfile.mkstemp", "pathlib.Path.mkdir"])
@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing_costs_only_the_entry(store, monkeypatch, step, number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    store.put("kernel", "old", b"kept")
    monkeypatch.setattr(step, fail)
    store.put("kernel", "new", b"lost")
    assert (store.get("kernel", "old"), store.get("kernel", "new"), len(list(store.entries()))) == (b"kept", None, 1)


def test_the_limit_holds_and_what_is_used_stays(tmp_path):
    store = DiskStore(tmp_path / "cache", 20_000)
    store.put("kernel", "favourite", b"x" * 1000)
    for n in range(100):
        store.put("kernel", str(n), b"x" * 1000)
        for entry in store.entries():
            os.utime(entry.path, (entry.used - 1, entry.used - 1))
        assert store.get("kernel", "favourite") and sum(entry.size for entry in store.entries()) <= 20_000


def _fill(store, rounds):
    for n in range(rounds):
        value = bytes([n % 8]) * 200_000
        store.put("kernel", str(n % 8), value)
        assert store.get("kernel", str(n % 8)) == value


def test_eight_writers_at_once_and_one_that_is_killed(store):
    context = multiprocessing.get_context("fork")
    victim, *writers = (context.Process(target=_fill, args=(store, rounds)) for rounds in (10**9, *[24] * 8))
    for process in (victim, *writers):
        process.start()
    for process in writers:
        process.join()
    victim.kill()
    victim.join()
    assert [process.exitcode for process in writers] == [0] * 8
    assert all(store.get("kernel", str(n)) == bytes([n]) * 200_000 for n in range(8))


def test_the_command_shows_prunes_and_clears(store, capsys):
    for n in range(4):
        store.put("graph", str(n), b"x" * 2**20)
    (mine := store.root / "v1" / "graph" / "notes.txt").write_text("not castiron's")
    assert main(["cache"]) == 0 and "4 entries, 4.0 MiB" in capsys.readouterr().out
    assert main(["cache", "prune", "--size", "2.5M"]) == 0 and len(list(store.entries())) == 2
    assert main(["cache", "clear"]) == 0 and not list(store.entries()) and mine.exists()


def test_bad_sizes_are_named(store, monkeypatch, capsys):
    assert [parse_size(text) for text in ("12", "1.5k", "2 GiB")] == [12, 1536, 2**31]
    with pytest.raises(SystemExit, match="2"):
        main(["cache", "prune", "--size", "lots"])
    assert capsys.readouterr().err.count("\n") == 1
    monkeypatch.setenv("CASTIRON_CACHE_LIMIT", "-1")
    with pytest.raises(SetupError, match="CASTIRON_CACHE_LIMIT"):
        open_store()


def test_an_entry_over_the_limit_pushes_out_no_other(tmp_path):
    store = DiskStore(tmp_path, 1000)
    store.put("kernel", "small", b"code")
    store.put("kernel", "large", bytes(1001))
    assert store.get("kernel", "small") == b"code" and store.get("kernel", "large") is None


def test_files_that_only_look_like_entries_are_left(tmp_path):
    files = [tmp_path / "v1.2/blobs" / ("0" * 64), tmp_path / "v1/videos/film.part"]
    for file in files:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    assert DiskStore(tmp_path, 1000).prune(0) == [] and all(file.exists() for file in files)
