"""The report's page, as a browser makes it."""

import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch

import castiron

MARKUP = "</script><img src=x onerror=alert(1)>&amp;"
PROGRAM = f"""
import torch

def model(x, w):
    hidden = (x @ w).tanh()  # {MARKUP}
    torch._dynamo.graph_break({MARKUP!r})
    return torch.linalg.inv(hidden).softmax(0)
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, "class": ""} | dict(attrs))

    def handle_data(self, data):
        self.text += data

    def having(self, name):
        return [element for element in self.elements if name in element["class"].split()]


@pytest.fixture
def saved(tmp_path, device):
    (file := tmp_path / "mod<b>èle&.py").write_text(PROGRAM)
    exec(compile(file.read_text(), file, "exec"), scope := {})
    model = scope["model"]
    model.__name__ = MARKUP
    report = castiron.explain(model, *torch.randn(2, 40, 40, device=device))
    report.save(tmp_path / "report.html")
    return report, tmp_path / "report.html"


def test_it_stands_alone_links_everything_and_keeps_text_as_text(saved):
    report, path = saved
    page = Page(path.read_text(encoding="utf-8"))
    assert page.text.count(MARKUP) >= 4 and "mod<b>èle&.py:5" in page.text
    assert [x["tag"] for x in page.elements if x["tag"] in ("img", "script", "link") or "src" in x] == ["script"]
    targets = {f"#{x['id']}" for x in page.elements if "id" in x}
    assert {x["href"] for x in page.elements if "href" in x} <= targets > {"#fallbacks", "#breaks", "#compiling"}
    assert len([x for x in page.elements if x["tag"] == "circle"]) == len(report.kernels) + len(report.library_calls)
    assert all(kernel.source.splitlines()[-2] in page.text for kernel in report.kernels)


def test_a_call_that_runs_nothing(tmp_path):
    report = castiron.explain(lambda x: x, torch.ones(1))
    report.save(tmp_path / "report.html")
    assert "launches: 0" in str(report) and "No kernel ran" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("device", ["cpu"])
def test_in_chromium_a_link_chooses_a_kernel_everywhere(saved, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    report, path = saved
    number = report.work.index(report.kernels[-1])
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run --dump-dom".split()
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", f"{path.as_uri()}#k{number}"]
    page = Page(subprocess.run(command, capture_output=True, encoding="utf-8", timeout=200, check=True).stdout)
    chosen = page.having("chosen")
    assert {x.get("data-kernel") or x["id"][1:] for x in chosen} == {str(number)}
    assert {x["tag"] for x in chosen} == {"a", "tr", "section"} and page.having("keyword")
    assert report.kernels[-1].source.splitlines()[-2] in page.text and not any(x["tag"] == "img" for x in page.elements)
