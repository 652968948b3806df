import importlib
import itertools
import json
import logging
import re

import pytest
import torch
import torch.nn.functional as F

from castiron.errors import CastironError
from castiron.interpret.program import run_program
from castiron.ir.program import Invoke
from castiron.options import parse_options
from castiron.tune import search
from castiron.tune.choices import add_choices, read_choices
from helpers.scheduling import check
from helpers.tuner_stand_ins import inputs_of, tune_without_a_gpu

ARGS = [torch.randint(-2, 3, shape).bfloat16() for shape in ((96, 1024), (128, 1024), (128,))]


def layer(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def compiled(**options):
    torch.compiler.reset()
    return check(layer, ARGS, machine="interpreted-gpu", **options)


def uses_library(result):
    return any(isinstance(step, Invoke) for step in result.programs[0].steps)


def why(result):
    origins = [
        x for step in result.programs[0].steps for x in getattr(step, "origins", [getattr(step, "origin", None)])
    ]
    return next(origin.why for origin in origins if origin and origin.why).splitlines()


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Stands in for a GPU on which the library is fastest, and the fifth plan doesn't build."""
    programs, built = [], itertools.count()

    class Executable:
        def __init__(self, program, build, store):
            if next(built) == 4:
                raise CastironError("no room")
            self.run = program

    class Bench:
        def __init__(self, site, programs):
            inputs = inputs_of(programs[0])
            self.args = [torch.ones(1 << 18).bfloat16().as_strided(node.shape, node.strides) for node in inputs]

        def agrees(self, program):
            if len(programs) < 3:  # interpreting is slow
                (result,) = run_program(program, self.args)
                assert torch.equal(result, layer(*map(torch.ones_like, ARGS)))
            return True

        def microseconds(self, program, expected):
            programs.append(program)
            return 1 if any(isinstance(step, Invoke) for step in program.steps) else 2

    tune_without_a_gpu(monkeypatch, tmp_path, Executable, Bench)
    return programs


def test_the_winner_is_remembered_and_can_be_replayed(timed, tmp_path, caplog):
    path = str(tmp_path / "choices.json")
    winner, second, *_ = why(compiled())
    assert re.fullmatch(r"tile=.*: [\d.]+ us modelled \(chosen by the cost model, for sm_90 .*\)", winner)
    assert second.startswith("library: ")
    with caplog.at_level(logging.INFO, "castiron.tune"):
        assert uses_library(tuned := compiled(mode="max-autotune"))
    assert "no room" in caplog.text and len(timed) > 1
    winner, second, *_ = why(tuned)
    assert winner.startswith("library: 1.0 us measured, ") and "chosen by timing" in winner and "2.0 us meas" in second
    timed.clear()
    assert uses_library(compiled(mode="max-autotune", choices=path)) and not timed
    ((name, plan),) = read_choices(path).items()
    assert name.startswith("sm_90 bfloat16 1x96x128x1024 kk") and plan == "library"
    assert uses_library(compiled(choices=path))

    assert not uses_library(compiled(choices=path, libraries=False)) and "can't use the pinned choice" in caplog.text
    add_choices(path, {name: "tile=64x64x64 warps=4 stages=4 split_k=2 persistent=0"})
    assert len(compiled(choices=path).launches) == 2


FORMAT_1 = """{
 "format": 1,
 "products": {
  "sm_90 bfloat16 1x4096x768x768 kk epilogue=3": "library",
  "sm_90 bfloat16 1x8192x8192x8192 kk epilogue=0": "tile=128x256x64 warps=8 stages=3 splits=1 resident=1",
  "sm_90 bfloat16 1x96x128x1024 kk epilogue=5": "tile=64x64x64 warps=4 stages=4 splits=2 resident=0",
  "sm_90 float16 1x64x50257x768 kk epilogue=0 unaligned": "padded library"
 }
}
"""


def test_a_file_of_format_1_opens_whole_and_is_obeyed(tmp_path):
    (path := tmp_path / "choices.json").write_text(FORMAT_1)
    plans = [
        "library",
        "tile=128x256x64 warps=8 stages=3 split_k=1 persistent=1",
        "tile=64x64x64 warps=4 stages=4 split_k=2 persistent=0",
        "padded library",
    ]
    expected = dict(zip(json.loads(FORMAT_1)["products"], plans, strict=True))
    assert read_choices(str(path)) == expected
    pinned = compiled(choices=str(path))
    assert why(pinned)[0].startswith(plans[2]) and "(pinned, " in why(pinned)[0] and len(pinned.launches) == 2
    assert path.read_text() == FORMAT_1
    add_choices(str(path), {"another": "library"})
    assert json.loads(path.read_text()) == {"format": 2, "choices": expected | {"another": "library"}}


def test_a_file_that_cannot_be_replaced_is_kept(tmp_path, monkeypatch, caplog):
    def refuse(*paths):
        raise PermissionError("read-only")

    (path := tmp_path / "choices.json").write_text(FORMAT_1)
    monkeypatch.setattr("os.replace", refuse)
    add_choices(str(path), {"another": "library"})
    assert path.read_text() == FORMAT_1 and "can't add to it" in caplog.text
    with pytest.raises(CastironError, match="can't write the choices"):
        add_choices(str(tmp_path / "new.json"), {})


def test_a_file_of_choices_is_only_written_to_add_some_and_may_be_a_link(timed, tmp_path):
    (link := tmp_path / "link.json").symlink_to(file := tmp_path / "choices.json")
    compiled(mode="max-autotune", choices=str(link))
    assert link.is_symlink() and len(read_choices(str(file))) == 1
    file.write_text(text := json.dumps(json.loads(file.read_text())))
    compiled(mode="max-autotune", choices=str(link))
    assert file.read_text() == text


def test_the_model_takes_over_when_the_time_is_spent(timed, monkeypatch):
    monkeypatch.setattr(search, "_BUDGET", 0)
    assert "by the cost model" in why(compiled(mode="max-autotune"))[0] and not timed


def test_more_ranks_than_matmuls_share_the_plans(timed, monkeypatch):
    monkeypatch.setattr(search, "rank_count", lambda: 2)
    monkeypatch.setattr(search, "divided", lambda pieces, work: {x: next(work([x])) for x in pieces})
    lines = why(compiled(mode="max-autotune"))
    # Each share has the library, to check against. In the second it doesn't build.
    assert len(timed) == 7 and sum("measured" in line for line in lines) == 7


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"format": 3, "choices": {}}', '{"format": 2, "products": {}}', '{"format": 1, "products": {"a": 1}}'],
)
def test_a_bad_file_is_named(text, tmp_path):
    (tmp_path / "choices.json").write_text(text)
    with pytest.raises(CastironError, match="choices.json"):
        read_choices(str(tmp_path / "choices.json"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_be_saved_on_windows(encoding, tmp_path):
    (tmp_path / "choices.json").write_text('{"format": 1,\r\n"products": {"a": "library"}}\r\n', encoding)
    assert read_choices(str(tmp_path / "choices.json")) == {"a": "library"}


def test_options_follow_the_file(tmp_path):
    path = tmp_path / "choices.json"
    with pytest.raises(ValueError, match="no file"):
        parse_options(None, {"choices": path})
    add_choices(str(path), {})
    before = parse_options(None, {"choices": path})
    assert parse_options(None, {"choices": path}) == before
    add_choices(str(path), {"a": "library"})
    assert parse_options(None, {"choices": path}) != before


def test_a_users_function_can_be_the_plan(timed, tmp_path, monkeypatch):
    source = "calls = []\ndef product(a, b, bias):\n    calls.append(a.shape)\n    return bias.addmm(a, b)\n"
    (tmp_path / "kernels_of_mine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module, path = importlib.import_module("kernels_of_mine"), str(tmp_path / "choices.json")
    names = parse_options(None, {"matmul_candidates": [module.product]}).matmul_candidates
    compiled(matmul_candidates=names)
    assert not module.calls
    compiled(mode="max-autotune", matmul_candidates=names, choices=path)
    assert len(module.calls) == 1
    add_choices(path, dict.fromkeys(read_choices(path), "kernels_of_mine:product"))
    compiled(matmul_candidates=names, choices=path)
    assert len(module.calls) == 2
    compiled(choices=path)  # a file alone runs nobody's code
    assert len(module.calls) == 2
    with pytest.raises(ValueError, match="top of a module"):
        parse_options(None, {"matmul_candidates": [lambda a, b, bias: a]})


@pytest.mark.gpu
def test_tuning_on_a_gpu(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path))
    args, path = [x.cuda() for x in ARGS], tmp_path / "choices.json"
    tuned = torch.compile(layer, backend="castiron", options={"mode": "max-autotune-no-cudagraphs", "choices": path})
    state = torch.cuda.get_rng_state()
    with caplog.at_level(logging.INFO, "castiron.tune"):
        assert torch.equal(tuned(*args), layer(*args))
    assert len(json.loads(path.read_text())["choices"]) == 1
    assert "dropped" not in caplog.text and caplog.text.count("takes") > 3
    assert torch.equal(torch.cuda.get_rng_state(), state)
