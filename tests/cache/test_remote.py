"""The shared cache, against a Redis server of the test's own."""

import shutil
import signal
import socket
import subprocess
import threading
import time

import pytest

from castiron.cache import remote
from castiron.cache.store import open_store
from castiron.errors import SetupError

redis = pytest.importorskip("redis")
pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")


@pytest.fixture
def server(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", "hunter2"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept" in line for line in process.stdout)
            process.url = f"redis://:hunter2@127.0.0.1:{port}"
            monkeypatch.setenv("CASTIRON_REMOTE_CACHE", process.url)
            yield process
        finally:
            process.kill()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def open_as(name, secret="ours"):
        monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path / name))
        monkeypatch.setenv("CASTIRON_REMOTE_CACHE_KEY", secret)
        return open_store()

    return open_as


def test_machines_with_one_secret_share_entries(server, machine):
    machine("a").put("kernel", "key", b"code")
    assert machine("b").get("kernel", "key") == b"code"
    assert machine("c", secret="theirs").get("kernel", "key") is None
    redis.Redis.from_url(server.url).flushall()
    assert machine("b").get("kernel", "key") == b"code"


def test_unsigned_altered_and_moved_entries_are_ignored(server, machine):
    client = redis.Redis.from_url(server.url)
    machine("a").put("kernel", "key", b"code")
    (name,) = client.keys()
    signed = client.get(name)
    machine("a").put("kernel", "another", b"other code")
    moved = client.get(next(other for other in client.keys() if other != name))
    for planted in (b"code", signed[:-1] + b"!", moved):
        client.set(name, planted)
        assert machine("b").get("kernel", "key") is None


def test_nothing_is_shared_without_a_secret(server, machine):
    with pytest.warns(RuntimeWarning, match="CASTIRON_REMOTE_CACHE_KEY"):
        machine("a", secret="").put("kernel", "key", b"code")
    assert redis.Redis.from_url(server.url).keys() == []


@pytest.mark.parametrize("trouble", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_that_is_down_or_slow_costs_one_warning(server, machine, monkeypatch, trouble):
    monkeypatch.setattr(remote, "TIMEOUT", 0.2)
    server.send_signal(trouble)
    time.sleep(0.05)
    with pytest.warns(RuntimeWarning, match="goes on without the cache") as caught:
        for n in range(50):
            assert machine("a").get("kernel", str(n)) is None
            machine("a").put("kernel", str(n), b"code")
    assert len(caught) == 1 and "hunter2" not in str(caught[0].message)
    assert machine("a").get("kernel", "7") == b"code"


@pytest.mark.parametrize("command", ["CONFIG SET maxmemory 1", "ACL SETUSER default -@write"])
def test_a_server_that_refuses_writes_is_still_read(server, machine, command):
    machine("a").put("kernel", "key", b"code")
    redis.Redis.from_url(server.url).execute_command(*command.split())
    with pytest.warns(RuntimeWarning, match="without writing to the cache") as caught:
        for n in range(5):
            machine("b").put("kernel", str(n), b"more")
    assert len(caught) == 1
    assert machine("b").get("kernel", "key") == b"code"


def test_a_bad_address_is_named(machine, monkeypatch):
    monkeypatch.setenv("CASTIRON_REMOTE_CACHE", "not an address")
    with pytest.raises(SetupError, match="redis://host"):
        machine("a")


def test_a_large_upload_has_more_than_the_usual_time(server, machine, monkeypatch):
    data = bytes(32 << 20)  # more than the sockets' buffers hold
    with monkeypatch.context() as patch:
        patch.setattr(remote, "TIMEOUT", 0.3)
        patch.setattr(remote, "_SLOWEST_UPLOAD", 1e5)
        store = remote.RedisStore(server.url, b"ours")
        store.put("kernel", "first", b"connects" * 100_000)
        server.send_signal(signal.SIGSTOP)
        threading.Timer(0.5, server.send_signal, [signal.SIGCONT]).start()
        store.put("kernel", "key", data)
    client = redis.Redis.from_url(server.url)
    assert max(map(client.strlen, client.keys())) > len(data)
