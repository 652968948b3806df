"""Divides pieces of work among the ranks of torch.distributed, through its store of keys and values.

There is no collective in it, so ranks need not have the same work, nor come at the same time. A rank claims a piece,
does it and posts the result. It waits only for pieces that another has claimed, and not for long.
"""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

log = logging.getLogger("castiron.tune")

PATIENCE = 20.0  # seconds to wait for other ranks, beyond twice what this one's own work took
_ANSWER = 5.0  # seconds for the store to answer

Work = Callable[[Sequence[str]], Iterable[str]]  # gives a result for each piece, in order


class _SharedStore:
    """Once the store has failed, every piece seems to be free and nothing is posted."""

    def __init__(self, store: Any) -> None:
        self._store = store

    @property
    def works(self) -> bool:
        return self._store is not None

    def _ask(self, question: Callable[[Any], Any], otherwise: Any) -> Any:
        """The store lives in one of the ranks. If that hangs, so does the question, which is why it has a thread."""
        answer: Future[Any] = Future()

        def run(store: Any) -> None:
            try:
                answer.set_result(question(store))
            except RuntimeError as error:
                answer.set_exception(error)

        if self.works:
            threading.Thread(target=run, args=(self._store,), name="castiron-ranks", daemon=True).start()
            try:
                return answer.result(_ANSWER)
            except (RuntimeError, TimeoutError) as error:
                log.warning("castiron can't reach the other ranks, and tunes alone: %s", str(error) or "no answer")
                self._store = None
        return otherwise

    def claim(self, piece: str) -> bool:
        return bool(self._ask(lambda store: store.add(_key("claim", piece), 1) == 1, True))

    def post(self, piece: str, result: str) -> str:
        """The result that was posted first, which all ranks then have."""
        return str(self._ask(lambda store: store.compare_set(_key("result", piece), "", result).decode(), result))

    def read(self, piece: str) -> str | None:
        key = _key("result", piece)
        return self._ask(lambda store: store.get(key).decode() if store.check([key]) else None, None)


def _key(kind: str, piece: str) -> str:
    return f"castiron/{kind}/{hashlib.sha256(piece.encode()).hexdigest()}"


def rank_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def divided(pieces: Sequence[str], work: Work) -> dict[str, str]:
    """The result of each piece. Ranks that name a piece alike mean the same work."""
    count, start = rank_count(), time.monotonic()
    if count == 1 or dist.group.WORLD is None:
        return dict(zip(pieces, work(pieces), strict=True))
    shared = _SharedStore(dist.group.WORLD.get_group_store())
    results: dict[str, str] = {}

    def do(some: Sequence[str]) -> None:
        for piece, result in zip(some, work(some) if some else (), strict=True):
            results[piece] = shared.post(piece, result)

    # First this rank's own share, and then the shares of those that haven't come.
    for offset in range(count):
        do([piece for piece in pieces[(dist.get_rank() + offset) % count :: count] if shared.claim(piece)])
    deadline = time.monotonic() + PATIENCE + 2 * (time.monotonic() - start)
    while missing := [piece for piece in pieces if piece not in results]:
        if shared.works and time.monotonic() < deadline:
            results |= {piece: found for piece in missing if (found := shared.read(piece))}
            time.sleep(0.05 * (len(results) < len(pieces)))
        else:
            log.warning("castiron got no results for %d trials from the other ranks, and does them here", len(missing))
            do(missing)
    return results
