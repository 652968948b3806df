"""Where the marks of the page's charts go. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from castiron.reports import units
from castiron.reports.report import Report

WIDTH, HEIGHT = 800, 170  # of the plotting area of memory over time
ROOF_WIDTH, ROOF_HEIGHT = 380, 205
_MOST_BARS = 4000


@dataclass(frozen=True)
class Bar:
    kernel: int
    left: float
    width: float
    top: float  # of the memory that is held
    title: str


@dataclass(frozen=True)
class Timeline:
    bars: list[Bar]
    graphs: list[tuple[float, float, str]]  # left, width and role
    times: list[tuple[float, str]]
    sizes: list[tuple[float, str]]


def _ticks(most: float, count: int) -> list[float]:
    """Round numbers from zero, of which the last is at least `most`."""
    unit = 10 ** math.floor(math.log10(most / count))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n * count >= most)
    return [step * n for n in range(math.ceil(most / step) + 1)]


def timeline(report: Report) -> Timeline:
    total, sizes = max(report.seconds, 1e-9), _ticks(max(report.peak_bytes, 4), 4)
    starts = [0.0, *accumulate(moment.seconds / total * WIDTH for moment in report.timeline)]
    shortest = total / _MOST_BARS * (len(report.timeline) > _MOST_BARS)  # a long loop's steps are drawn in bunches
    bars, first = [], 0
    for n, moment in enumerate(report.timeline):
        if (starts[n + 1] - starts[first]) / WIDTH * total >= shortest or n + 1 == len(report.timeline):
            held = max(each.held_bytes for each in report.timeline[first : n + 1])
            title = f"{report.work[moment.kernel].name}\n{units.seconds(moment.seconds)}, {units.size(held)} held"
            top = HEIGHT * (1 - held / sizes[-1])
            bars.append(Bar(moment.kernel, starts[first], starts[n + 1] - starts[first], top, title))
            first = n + 1
    graphs = []
    for graph, numbers in groupby(range(len(report.timeline)), lambda n: report.timeline[n].graph):
        inside = list(numbers)
        graphs.append((starts[inside[0]], starts[inside[-1] + 1] - starts[inside[0]], report.runs[graph].role))
    times = [(tick / total * WIDTH, units.seconds(round(tick, 12))) for tick in _ticks(total, 7) if tick <= total]
    return Timeline(bars, graphs, times, [(HEIGHT * (1 - tick / sizes[-1]), units.size(tick)) for tick in sizes])


@dataclass(frozen=True)
class Roofline:
    device: str
    bandwidth: float
    roofs: list[tuple[str, float, str]]  # the points of a line, the height of its flat part, and its label
    dots: list[tuple[int, float, float, float]]  # the kernel, x, y and radius
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]


class _Decades:
    """A logarithmic axis. What lies further below its top than `most` decades is drawn at its start."""

    def __init__(self, values: Sequence[float], length: float, most: int) -> None:
        self.high = math.ceil(math.log10(max(values) * 1.3))
        self.low, self.length = max(math.floor(math.log10(min(values) / 1.3)), self.high - most), length

    def __call__(self, value: float) -> float:
        return max(math.log10(value) - self.low, 0) / (self.high - self.low) * self.length if value else 0

    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1)]


def roofline(report: Report) -> Roofline | None:
    """Of the device that does most of the work."""
    rated = [(n, kernel) for n, kernel in enumerate(report.work) if report.share(kernel) and kernel.bytes]
    if not rated:
        return None
    device = max(rated, key=lambda pair: pair[1].seconds)[1].device
    rated = sorted((pair for pair in rated if pair[1].device == device), key=lambda pair: -pair[1].seconds)
    bandwidth = report.limits(rated[0][1])[0]
    peaks = {report.limits(kernel)[1]: kernel.dtype for _, kernel in reversed(rated)}
    busy = [kernel for _, kernel in rated if kernel.flops]
    x = _Decades([0.2, 3 * max(peaks) / bandwidth, *(kernel.flops / kernel.bytes for kernel in busy)], ROOF_WIDTH, 6)
    y = _Decades([0.2 * bandwidth, *peaks, *(kernel.flops / kernel.seconds for kernel in busy)], ROOF_HEIGHT, 5)
    start, roofs = max(10.0**x.low, 10.0**y.low / bandwidth), []
    for peak, dtype in peaks.items():
        corners = (x(start), y(start * bandwidth)), (x(peak / bandwidth), y(peak)), (ROOF_WIDTH, y(peak))
        points = " ".join(f"{across:.1f},{ROOF_HEIGHT - up:.1f}" for across, up in corners)
        roofs.append((points, ROOF_HEIGHT - y(peak), f"{dtype}: {units.flops(peak)}/s"))
    dots = [
        (n, x(k.flops / k.bytes), ROOF_HEIGHT - y(k.flops / k.seconds), 3 + 11 * math.sqrt(k.seconds / report.seconds))
        for n, k in rated
    ]
    across = [(x(tick), f"{tick:g}") for tick in x.ticks()]
    up = [(ROOF_HEIGHT - y(tick), units.flops(tick).replace("FLOP", "")) for tick in y.ticks()]
    return Roofline(device, bandwidth, roofs, dots, across, up)
