#!/usr/bin/env python3
"""Write docs/performance.md and the README's headline from benchmarks/results/ and benchmarks/templates/.

python benchmarks/publish.py
"""

import argparse
import math
import re
from pathlib import Path

import convnets  # noqa: F401
import jinja2
import ratios
import results
import zoo  # noqa: F401
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
HEADLINE = re.compile(r"(?<=<!-- benchmarks/publish.py writes from here -->\n).*(?=<!-- to here -->)", re.DOTALL)


def figure(value, scale: float = 1) -> str:
    """Three digits, or all of the integer part. A figure that wasn't taken is an empty cell."""
    if value is None or isinstance(value, jinja2.Undefined):
        return ""
    value *= scale
    decimals = max(0, 2 - math.floor(math.log10(value))) if value else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text


def formatter(form: str):
    return lambda value: "" if value is None or isinstance(value, jinja2.Undefined) else form.format(float(value))


def workloads(*names: str) -> list[str]:
    return [name for given in names for name, (group, _) in WORKLOADS.items() if given in (name, group)]


def read_template(name: str) -> str:
    """A line that starts with % is a statement. Jinja's own line statements would swallow the blank lines after it."""
    return re.sub(r"^% (.*)\n", r"{% \1 %}", (HERE / "templates" / name).read_text(), flags=re.MULTILINE)


def render(template: str, folder: Path) -> str:
    files = {path.stem: results.read(path) for path in folder.glob("*.json")}
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read_template),
        undefined=jinja2.ChainableUndefined,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "figure": figure,
        "ratio": formatter("{:.2f}"),
        "percent": formatter("{:.0%}"),
        "error": formatter("{:.0e}"),
        "mean": ratios.geometric_mean,
        "with_ratios": ratios.with_ratios,
    }
    environment.globals |= {
        "file": files.__getitem__,
        "compared": lambda name, *names, by="time": ratios.comparisons(files[name], workloads(*names), by),
        "PEERS": ratios.PEERS,
    }
    return re.sub(r"\n{3,}", "\n\n", environment.get_template(template).render()).strip() + "\n"


def pages(folder: Path = HERE / "results") -> dict[Path, str]:
    """What each page should hold."""
    readme = HERE.parent / "README.md"
    text, found = HEADLINE.subn(lambda _: render("headline.md.jinja", folder), readme.read_text())
    if not found:
        raise SystemExit(f"{readme} has lost the comments that mark its headline")
    return {readme: text, HERE.parent / "docs" / "performance.md": render("performance.md.jinja", folder)}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    for path, text in pages().items():
        path.write_text(text)
