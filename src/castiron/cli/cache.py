"""`castiron cache`."""

from argparse import Namespace
from typing import Any

from castiron.cache.disk import DiskStore
from castiron.cache.store import disk_store, refusal
from castiron.cli.outcome import Outcome
from castiron.errors import SetupError


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"


def checked_store() -> DiskStore:
    store = disk_store()
    if reason := refusal(store.root):
        raise SetupError(reason)
    if store.root.exists() and not store.root.is_dir():
        raise SetupError(f"CASTIRON_CACHE_DIR names {store.root}, which is not a folder.")
    return store


def cache(arguments: Namespace) -> Outcome:
    store, lines, removed = checked_store(), [], []
    if arguments.size is not None and arguments.action != "prune":
        raise SetupError("--size goes with `castiron cache prune`.")
    wanted = {"clear": 0, "prune": store.limit if arguments.size is None else arguments.size}.get(arguments.action)
    if wanted is not None:
        removed = store.prune(wanted)
        lines.append(f"Removed {len(removed)} entries, {mebibytes(sum(entry.size for entry in removed))}.")
    entries = list(store.entries())
    total = sum(entry.size for entry in entries)
    lines.append(f"{store.root}: {len(entries)} entries, {mebibytes(total)} of at most {mebibytes(store.limit)}")
    kinds: dict[str, Any] = {}
    for kind in sorted({entry.kind for entry in entries}):
        sizes = [entry.size for entry in entries if entry.kind == kind]
        kinds[kind] = {"entries": len(sizes), "bytes": sum(sizes)}
        lines.append(f"  {kind:16}{len(sizes):8}{mebibytes(sum(sizes)):>14}")
    if is_stuck := wanted is not None and total > wanted:
        lines.append("Some entries could not be removed.")
    facts = {"folder": str(store.root), "entries": len(entries), "bytes": total, "limit": store.limit, "kinds": kinds}
    return Outcome("\n".join(lines), facts | {"removed": len(removed)}, not is_stuck)
