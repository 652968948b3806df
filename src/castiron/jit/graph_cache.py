"""The cache of whole compiled graphs. A hit (a warm start) skips AOTAutograd's tracing and all of the compiler."""

import functools
import hashlib
import importlib.metadata
import io
import json
import logging
import pickle
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.cache.source import own_source
from castiron.compat import cache_key, dynamo
from castiron.compat.tensors import real_tensors
from castiron.compat.weights import which_are_weights
from castiron.errors import SetupError
from castiron.frontend.origins import origin_of
from castiron.ir.graph import Origin
from castiron.jit.calling import Compiled, aliasing
from castiron.jit.machine import target_for
from castiron.options import Options
from castiron.targets.binary import Store
from castiron.targets.cpu.toolchain import find_compiler

log = logging.getLogger("castiron.cache")
_SLOTS = 4  # entries for each key; graphs with one key can have different guards on their sizes


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


@functools.cache
def _program_digest(path: str, _modified: int) -> str:
    return _digest(Path(path).read_bytes())


def _parts(gm: GraphModule, example_inputs: Sequence[Any], options: Options) -> dict[str, str]:
    """The named parts of the cache key: everything that affects what a graph compiles to."""
    tensors = [value for value in example_inputs if isinstance(value, torch.Tensor)]
    devices = {str(tensor.device) for tensor in tensors}
    targets = {device: target_for(device) for device in sorted(devices) if device.startswith("cuda")}
    compiler, *flags = find_compiler()
    if not options.mode.startswith("max-autotune"):  # which rewrites the choices file; other modes only read it
        options = replace(options, choices="")
    parts = {
        "graph": _digest(cache_key.operations(gm)),
        "inputs": _digest(cache_key.inputs(gm, example_inputs, with_hints=options.deterministic)),
        # The graph records an input's state after the call, and a write may have made it require a gradient.
        "inputs that need gradients": [tensor.requires_grad for tensor in tensors],
        # What `autocast(device)` and `.cuda()` mean inside the graph.
        "autocast's default dtypes": [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
        "current GPU": torch.cuda.current_device() if torch.cuda.is_initialized() else 0,
        "weights": options.freeze and which_are_weights(gm, example_inputs),
        "castiron's source": own_source(),
        "cache_key_tag": torch.compiler.config.cache_key_tag,
        "python": sys.version_info[:2],
        "C compiler": (_program_digest(compiler, Path(compiler).stat().st_mtime_ns), flags),
        "triton": importlib.metadata.version("triton") if targets else None,
        "targets": [
            (device, asdict(target) | {"features": sorted(target.features)})
            for device, target in (targets | {"cpu": target_for("cpu")}).items()
        ],
        **{f"option {name}": value for name, value in asdict(options).items()},
        **cache_key.state(),
    }
    return {name: repr(value) for name, value in parts.items()}


def _lines(gm: GraphModule) -> list[tuple[str, int, str]]:
    origins = (
        origin_of(node) for module in gm.modules() if isinstance(module, GraphModule) for node in module.graph.nodes
    )
    return [(origin.file, origin.line, origin.code) for origin in origins]


def _origin_at(operator: str, node: int | None) -> Origin:
    """Pickled in place of an Origin, so that a cache hit takes source lines from the program that loads it."""
    return Origin(operator)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, gm: GraphModule) -> None:
        super().__init__(io.BytesIO(data))
        self._lines = _lines(gm)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _origin_at.__name__):
            return lambda operator, node: Origin(operator, *(() if node is None else self._lines[node]))
        return super().find_class(module, name)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, lines: Sequence[tuple[str, int, str]]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._nodes = {line: n for n, line in reversed(list(enumerate(lines)))}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Origin:
            return _origin_at, (value.operator, self._nodes.get((value.file, value.line, value.code)))
        return NotImplemented


@dataclass
class CacheEntry:
    """One graph's key in the cache, through which it is loaded or saved."""

    store: Store
    parts: dict[str, str]
    gm: GraphModule
    slot: int = 0

    def _key(self) -> str:
        return json.dumps([self.parts, self.slot])

    def load(self, example_inputs: Sequence[Any]) -> Compiled | None:
        for self.slot in range(_SLOTS):
            if (data := self.store.get("graph", self._key())) is None:
                break
            assumed, _, rest = data.partition(b"\0")
            if dynamo.assume(assumed.decode(), example_inputs):
                compiled: Compiled = _Unpickler(rest, self.gm).load()
                try:
                    compiled.first.ready()
                except SetupError:  # it is for another GPU, which no input is on
                    break
                log.info("hit: graph %s", self.parts["graph"][1:13])
                return compiled
        if log.isEnabledFor(logging.INFO):
            log.info("miss: graph %s: %s", self.parts["graph"][1:13], self._difference())
        return None

    def _difference(self) -> str:
        if (data := self.store.get("last-key", self.parts["graph"])) is None:
            return "the cache has no graph with these operations"
        last = json.loads(data)
        differing = [name for name, value in self.parts.items() if last.get(name) != value]
        short = [name for name in differing if len(self.parts[name]) < 40]
        told = [f"{name} ({last.get(name)}, now {self.parts[name]})" if name in short else name for name in differing]
        if told:
            return f"it was last compiled with different {', '.join(told)}"
        return "its entry assumes other sizes" if self.slot else "its entry was pruned or damaged"

    def save(self, compiled: Compiled, assumed: str | None) -> None:
        file = io.BytesIO()
        file.write((assumed or "").encode() + b"\0")
        try:
            with real_tensors():
                _Pickler(file, _lines(self.gm)).dump(compiled)
        except Exception as error:  # a failure to cache only costs time
            log.info("not kept: graph %s: %s", self.parts["graph"][1:13], error)
            return
        self.store.put("graph", self._key(), file.getvalue())
        self.store.put("last-key", self.parts["graph"], json.dumps(self.parts).encode())


def cache_entry_for(
    gm: GraphModule, example_inputs: Sequence[Any], options: Options, store: Store | None
) -> CacheEntry | None:
    """None if the whole graph can't be cached. Its kernels still are."""
    if store is None or torch.compiler.config.force_disable_caches:
        return None
    try:
        return CacheEntry(store, _parts(gm, example_inputs, options) | {"sharing": repr(aliasing(example_inputs))}, gm)
    except cache_key.Uncacheable as reason:
        log.info("not kept: a graph, because %s", reason)
        return None
