"""Rows of compare.py and survey.py, turned into ratios to the best peer."""

import math
import statistics
from dataclasses import dataclass

PEERS = {"eager": "Eager", "inductor": "Inductor", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


@dataclass(frozen=True)
class Comparison:
    """One workload's rows in one results file."""

    workload: str
    rows: list[dict]
    by: str = "time"  # or "kernels"
    needs_inductor: bool = True

    def of(self, family: str) -> list[dict]:
        """The rows of a compiler in all its modes, or of a runtime."""
        return [row for row in self.rows if row["contender"].partition("-")[0] == family]

    def fastest(self, family: str) -> dict:
        return min((row for row in self.of(family) if self.by in row), key=lambda row: row[self.by], default={})

    def time(self, family: str) -> float | None:
        return self.fastest(family).get(self.by)

    def first(self, family: str, key: str) -> float | None:
        """From the mode that ran first. Of first calls, only its is cold."""
        return next((row[key] for row in self.of(family) if key in row), None)

    @property
    def problem(self) -> str | None:
        """Why there is no ratio. A peer that fails isn't a reason, but one that had no time to finish is."""
        if self.time("castiron") is None:
            return "castiron fails" if any("failed" in row for row in self.of("castiron")) else "not measured"
        if not math.isfinite(float(self.fastest("castiron").get("error", 0))):
            return "castiron's result is not finite"
        cut_short = any("unfinished" in row for peer in PEERS for row in self.of(peer))
        if cut_short or (self.needs_inductor and not self.of("inductor")) or self.peer_time is None:
            return "a peer was not measured"
        return None

    @property
    def failed_modes(self) -> list[str]:
        return [row["contender"] for row in self.of("castiron") if "failed" in row]

    @property
    def peer_time(self) -> float | None:
        return min(filter(None, map(self.time, PEERS)), default=None)

    @property
    def ratio(self) -> float | None:
        return None if self.problem else self.peer_time / self.time("castiron")

    @property
    def compile_share(self) -> float | None:
        """castiron's first call beyond tracing, over Inductor's."""
        trace, ours, theirs = self.first("eager", "trace"), *(self.first(x, "first") for x in ("castiron", "inductor"))
        return None if None in (trace, ours, theirs) else (ours - trace) / (theirs - trace)


def comparisons(data: dict, workloads: list[str], by: str = "time") -> list[Comparison]:
    """One for each of the workloads, even if the file lacks it. A transcribed file may have only the best peer."""
    needs_inductor = "inductor" in data["command"] and not data.get("transcribed")
    return [Comparison(x, [row for row in data["rows"] if row["workload"] == x], by, needs_inductor) for x in workloads]


def with_ratios(found: list[Comparison]) -> list[Comparison]:
    """Worst first."""
    return sorted((x for x in found if not x.problem), key=lambda x: x.ratio)


def geometric_mean(found: list[Comparison], of: str = "ratio") -> float | None:
    values = [value for x in found if (value := getattr(x, of)) is not None]
    return statistics.geometric_mean(values) if values else None
