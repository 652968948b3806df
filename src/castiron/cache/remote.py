"""A cache in Redis, shared by machines that hold the same secret.

Entries hold code that gets run, so each is signed together with its key, and one that doesn't verify is a miss.
"""

import hashlib
import hmac
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

from castiron.cache.disk import FORMAT, address
from castiron.errors import SetupError

TIMEOUT = 1.0  # seconds for one request, with the name look-up and the connection
REST = 300.0  # seconds for which a server that failed is left alone
LIFETIME = 30 * 24 * 3600  # seconds for which the server keeps an entry
_SLOWEST_UPLOAD = 5e6  # bytes a second
_READING, _WRITING = "the cache", "writing to the cache"


class RedisStore:
    def __init__(self, url: str, secret: bytes) -> None:
        try:
            import redis
        except ImportError:
            raise SetupError("CASTIRON_REMOTE_CACHE needs Redis's client: pip install 'castiron[redis]'") from None
        try:
            self._client = redis.Redis.from_url(url, socket_timeout=REST, socket_connect_timeout=TIMEOUT, retry=None)
            parts = urlsplit(url)
        except ValueError:  # its message may quote the password
            raise SetupError("CASTIRON_REMOTE_CACHE must be an address such as redis://host:6379/0.") from None
        self._server = parts.netloc.rpartition("@")[2] or parts.path
        self._secret = secret
        self._failed_at: dict[str, float] = {}

    def _signature(self, name: str, data: bytes) -> bytes:
        return hmac.digest(self._secret, name.encode() + b"\0" + data, hashlib.sha256)

    def _name(self, kind: str, key: str) -> str:
        """Each secret has entries of its own, so that teams on one server don't overwrite each other's."""
        return f"castiron:{FORMAT}:{kind}:{self._signature('name', address(kind, key).encode()).hex()}"

    def _ask(self, doing: str, request: Callable[[], Any], seconds: float) -> Any:
        """A thread bounds the whole request. The socket's own timeout only ends a thread that was given up on."""
        # A server that takes no writes, being full or read-only, may still be read.
        if any(time.monotonic() < self._failed_at.get(each, -REST) + REST for each in (_READING, doing)):
            return None
        answer: Future[Any] = Future()

        def work() -> None:
            try:
                answer.set_result(request())
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=work, name="castiron-redis", daemon=True).start()
        try:
            return answer.result(seconds)
        except Exception as error:
            first, self._failed_at[doing] = doing not in self._failed_at, time.monotonic()
            if first:
                reason = str(error) or "it didn't answer in time"
                warnings.warn(f"castiron goes on without {doing} at {self._server}: {reason}", RuntimeWarning, 1)
            return None

    def get(self, kind: str, key: str) -> bytes | None:
        name = self._name(kind, key)
        signed = self._ask(_READING, lambda: self._client.get(name), TIMEOUT)
        if isinstance(signed, bytes) and hmac.compare_digest(signed[:32], self._signature(name, signed[32:])):
            return signed[32:]
        return None

    def put(self, kind: str, key: str, data: bytes) -> None:
        name = self._name(kind, key)
        signed = self._signature(name, data) + data
        self._ask(_WRITING, lambda: self._client.set(name, signed, ex=LIFETIME), TIMEOUT + len(data) / _SLOWEST_UPLOAD)
