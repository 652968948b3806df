"""Fills in the page's template. Jinja escapes every value, and the page's policy allows only its own script."""

import base64
import hashlib
import linecache
import os
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise

import jinja2
import torch
from markupsafe import Markup

import castiron
from castiron.ir.graph import Origin
from castiron.jit.machine import target_for
from castiron.reports import units
from castiron.reports.page import charts
from castiron.reports.report import KernelReport, Report

_BRIDGED = 3  # lines between two of interest that are shown too
KINDS = {
    "product": "matmul or convolution",
    "attention": "attention",
    "rows": "reduction, scan or sort",
    "pointwise": "pointwise",
    "library": "library call",
    "fallback": "fallback",
    "custom": "custom operator",
    "collective": "collective",
    "transfer": "transfer",
}


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    anchor: str  # empty for one that is only there as context
    kernels: list[int]
    follows_gap: bool


def _listings(report: Report, anchors: dict[tuple[str, int], str], order: list[int]) -> dict[str, list[Line]]:
    """The user's lines by file. What was traced wins over a file that has gone or changed."""
    kernels: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    traced: dict[tuple[str, int], str] = {}
    remarks = [(None, remark.origin) for remarks in report.remarks().values() for remark in remarks]
    for number, origin in [*((n, origin) for n in order for origin in report.work[n].origins), *remarks]:
        if origin and origin.file:
            anchors.setdefault((origin.file, origin.line), f"l{len(anchors)}")
            traced[origin.file, origin.line] = traced.get((origin.file, origin.line)) or origin.code
            found = kernels[origin.file][origin.line]
            found += [] if number is None or number in found else [number]
    listings = {}
    for file, by_line in kernels.items():
        wanted = sorted(by_line)
        intact = all(traced[file, n].partition("\n")[0] in linecache.getline(file, n) for n in wanted)
        bridges = (n for a, b in pairwise(wanted) if intact and b - a <= _BRIDGED + 1 for n in range(a, b))
        numbers = sorted({*wanted, *bridges})
        texts = [linecache.getline(file, n).rstrip() if intact else traced[file, n].partition("\n")[0] for n in numbers]
        listings[file] = [
            Line(n, text, anchors.get((file, n), ""), by_line.get(n, []), n > numbers[0] and n - 1 not in numbers)
            for n, text in zip(numbers, textwrap.dedent("\n".join(texts)).split("\n"), strict=True)
        ]
    return listings


def _by_line(kernel: KernelReport) -> list[tuple[Origin, list[str]]]:
    lines: dict[tuple[str, int], tuple[Origin, list[str]]] = {}
    for origin in kernel.origins:
        name = origin.operator.removeprefix("aten.").removesuffix(".default")
        lines.setdefault((origin.file, origin.line), (origin, []))[1].append(name)
    return list(lines.values())


def _split_source(kernel: KernelReport) -> tuple[str, str]:
    """The support code, and the kernel's own function."""
    starts = (kernel.source.rfind(mark) for mark in (f"void {kernel.name}(", "@triton.jit"))
    start = max(*starts, 0)
    return kernel.source[:start], kernel.source[start:]


def _machine(report: Report) -> str:
    gpus = sorted({kernel.device for kernel in report.work if kernel.device.startswith("cuda")})
    cpu = f"CPU ({target_for('cpu').arch}, {units.count(torch.get_num_threads(), 'thread')})"
    return ", ".join(map(torch.cuda.get_device_name, gpus)) or cpu


def render(report: Report) -> str:
    template, style, script = (
        files(__package__).joinpath(f"page.{x}").read_text("utf-8") for x in ("html", "css", "js")
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "seconds": units.seconds,
        "size": units.size,
        "flops": units.flops,
        "base": os.path.basename,
    }
    order = sorted(range(len(report.work)), key=lambda n: -report.work[n].seconds)
    anchors: dict[tuple[str, int], str] = {}
    return environment.from_string(template).render(
        report=report,
        order=order,
        rank={number: place + 1 for place, number in enumerate(order)},
        listings=_listings(report, anchors, order),
        anchors=anchors,
        by_line=_by_line,
        split_source=_split_source,
        count=units.count,
        kinds=KINDS,
        charts=charts,
        about=f"{_machine(report)} · castiron {castiron.__version__} · PyTorch {torch.__version__}",
        style=Markup(style),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
