"""What one call of a compiled function ran."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from castiron.ir.graph import Origin
from castiron.jit.dump import write_graph
from castiron.reports import peak_rates, units
from castiron.reports.recording import Run

FORMAT = 1  # of the JSON
_SHOWN = 10  # rows in the summary


@dataclass
class KernelReport:
    """A generated kernel, or an operator that PyTorch runs. Its figures are sums over its launches in one call."""

    name: str
    source: str  # empty unless it is generated
    # "product" (a matmul or convolution), "attention", "rows" or "pointwise" if it is generated, and otherwise
    # "library", "fallback", "custom", "collective" or "transfer".
    kind: str
    device: str
    dtype: str  # of its matmuls' operands
    tensors: list[str]
    origins: list[Origin] = field(default_factory=list)
    launches: int = 0
    seconds: float = 0.0
    bytes: int = 0
    flops: int = 0
    choices: list[str] = field(default_factory=list)

    @property
    def operators(self) -> list[str]:
        return list(dict.fromkeys(origin.operator for origin in self.origins))


@dataclass(frozen=True)
class TimelineEvent:
    """One launch, or one call of PyTorch."""

    kernel: int  # in `Report.work`
    graph: int
    seconds: float
    held_bytes: int


@dataclass(frozen=True)
class FusionBarrier:
    """Why two entries of `Report.work` were not fused, although one reads the other's result."""

    producer: int
    reader: int
    reason: str


@dataclass(frozen=True)
class Remark:
    text: str
    origin: Origin | None = None

    def __str__(self) -> str:
        place = f"{self.origin.file}:{self.origin.line}: " if self.origin and self.origin.file else ""
        return place + self.text.partition("\n")[0]


def _tally(names: Iterable[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in Counter(names).items()) or "none"


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    work: list[KernelReport]  # the distinct ones, in the order of their first launch
    timeline: list[TimelineEvent]
    borders: list[FusionBarrier]
    graph_breaks: list[Remark]
    recompiles: list[Remark]
    uncaptured: list[Remark]  # what runs between CUDA graphs
    compile_seconds: dict[str, float]  # by stage
    runs: Sequence[Run]

    @property
    def kernels(self) -> list[KernelReport]:
        return [kernel for kernel in self.work if kernel.source]

    @property
    def launches(self) -> int:
        return sum(kernel.launches for kernel in self.kernels) + len(self.library_calls)

    @property
    def library_calls(self) -> list[str]:
        return self._calls("library")

    @property
    def fallbacks(self) -> list[str]:
        return self._calls("fallback")

    @property
    def workspace_bytes(self) -> int:
        """Of the graph that needs most."""
        return max((run.workspace_bytes for run in self.runs), default=0)

    @property
    def peak_bytes(self) -> int:
        return max((moment.held_bytes for moment in self.timeline), default=0)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.work)

    def _calls(self, kind: str) -> list[str]:
        return [self.work[moment.kernel].name for moment in self.timeline if self.work[moment.kernel].kind == kind]

    def limits(self, kernel: KernelReport) -> tuple[float, float]:
        """The peak bytes and FLOPs a second measured on this machine, for the kernel's device and dtype."""
        alike = (x for x in self.kernels if (x.kind, x.device, x.dtype) == ("product", kernel.device, kernel.dtype))
        flops = max([peak_rates.peak_flops(kernel.device, kernel.dtype), *(x.flops / x.seconds for x in alike)])
        return peak_rates.peak_bandwidth(kernel.device), flops

    def share(self, kernel: KernelReport) -> tuple[float, str] | None:
        """The fraction of the roofline that it reaches, and which limit applies. Cached data can make it exceed 1."""
        if not (kernel.source or kernel.kind == "library"):
            return None
        bandwidth, flops = self.limits(kernel)
        least, limit = max((kernel.bytes / bandwidth, "memory"), (kernel.flops / flops, "compute"))
        return least / kernel.seconds, limit

    def __repr__(self) -> str:
        return f"<Report on {self.name}: {len(self.kernels)} kernels, {self.launches} launches>"

    def __str__(self) -> str:
        lines = [
            f"{self.name}: {units.seconds(self.seconds)} of work in {units.count(len(self.runs), 'graph')}, "
            f"compiled in {units.seconds(sum(self.compile_seconds.values()))}",
            f"kernels: {len(self.kernels)}, launches: {self.launches}, "
            f"workspace: {units.size(self.workspace_bytes)}, peak memory: {units.size(self.peak_bytes)}",
            f"library calls: {_tally(self.library_calls)}",
            f"fallbacks: {_tally(self.fallbacks)}",
        ]
        for title, remarks in self.remarks().items():
            lines += [f"{title}: {remark}" for remark in remarks[:3]]
            lines += [f"{title}: and {len(remarks) - 3} more"] * (len(remarks) > 3)
        slowest = sorted(self.work, key=lambda kernel: -kernel.seconds)
        lines += [f"\n{'time':>9} {'calls':>5} {'of the limit':>13}  name"] * bool(slowest)
        for kernel in slowest[:_SHOWN]:
            share = "{:.0%} {:7}".format(*found) if (found := self.share(kernel)) else ""
            origin = next((origin for origin in kernel.origins if origin.file), None)
            place = f"  ({os.path.basename(origin.file)}:{origin.line})" if origin else ""
            lines.append(f"{units.seconds(kernel.seconds):>9} {kernel.launches:5} {share:>13}  {kernel.name}{place}")
        if rest := slowest[_SHOWN:]:
            spent, launches = units.seconds(sum(x.seconds for x in rest)), sum(x.launches for x in rest)
            lines.append(f"{spent:>9} {launches:5} {'':13}  {len(rest)} more")
        return "\n".join(map(units.printable, lines))

    def remarks(self) -> dict[str, list[Remark]]:
        return {"graph break": self.graph_breaks, "recompile": self.recompiles, "outside CUDA graphs": self.uncaptured}

    def to_json(self) -> str:
        sums = "name launches library_calls fallbacks workspace_bytes peak_bytes seconds compile_seconds".split()
        lists = "timeline borders graph_breaks recompiles uncaptured".split()
        work = [asdict(x) | {"operators": x.operators, "share_of_limit": self.share(x)} for x in self.work]
        return json.dumps(
            {"format": FORMAT, "kernels": [x for x in work if x["source"]]}
            | {name: getattr(self, name) for name in sums}
            | {"work": [{key: value for key, value in x.items() if key != "source"} for x in work]}
            | {name: [asdict(item) for item in getattr(self, name)] for name in lists}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page, which needs no other file and no network."""
        from castiron.reports.page.render import render

        Path(path).write_text(render(self), encoding="utf-8", errors="backslashreplace")

    def save_source(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes each compiled graph into a new folder inside this one, with a `run.py` that runs and times it."""
        distinct = {run.code: run for run in self.runs if run.code}
        return [write_graph(Path(folder), run.role, run.gm, code, run.examples) for code, run in distinct.items()]
