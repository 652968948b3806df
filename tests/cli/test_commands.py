"""The command line."""

import json
import shlex
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import castiron
from castiron import cli
from castiron.cli.arguments import parse
from castiron.cli.timing import compare
from castiron.exporting.calling import Fields
from helpers.exporting_cases import HERE, mlp, tagger_inputs

COMMANDS = "demo export run explain verify bench cache doctor".split()


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. It gives the JSON, or the one line of an error."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        assert cli.main([*map(str, words), "--json"]) == status, capsys.readouterr()
        printed = capsys.readouterr()
        if status < 2:
            return json.loads(printed.out)
        assert not printed.out and printed.err.count("\n") == 1
        return printed.err

    return run


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "model.pt2"
    sizes = ({0: torch.export.Dim("batch", max=64)},)
    torch.export.save(torch.export.export(mlp(), (torch.randn(8, 10),), dynamic_shapes=sizes), path)
    return path


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    options, examples = capsys.readouterr().out.split("examples:\n")
    assert "--json" in options and examples
    for line in examples.splitlines():
        assert parse(shlex.split(line)[1:]).handler.endswith(name)


def test_export_writes_a_zip_that_run_takes(command, program):
    assert command("export", program, "-o", "new/out.zip", "--archs", *HERE)["entries"] == ["forward"]
    with zipfile.ZipFile("new/out.zip") as archive:
        assert {"libmodel.so", "model.h", "src/core.c"} <= set(archive.namelist())
    np.save("x.npy", x := torch.randn(3, 10))
    expected = torch.export.load(program).module()(x)
    assert_close(castiron.load("new/out.zip")(x), expected)
    assert_close(torch.tensor(command("run", "new/out.zip", "x.npy")["outputs"]["output_0"]["values"]), expected)
    command("run", program, "-o", "y.npy", "x.npy")
    assert_close(torch.from_numpy(np.load("y.npy")), expected)
    assert "would replace the program" in command("export", program, "-o", program, status=2)
    assert "no CPU architecture" in command("export", program, "-o", "out", "--archs", "z80", status=2)


def test_run_reads_each_kind_of_file_in_either_order(command, tagger):
    ids, mask = tagger_inputs(3, 9)
    odd_ids, odd_mask = np.asfortranarray(ids.numpy().astype(">i8")), np.asfortranarray(mask)
    save_file({"mask": mask, "ids": ids}, "both.safetensors")
    np.savez_compressed("named.npz", mask=odd_mask, ids=odd_ids)
    np.savez("unnamed.npz", ids, mask)
    np.save("a=b.npy", odd_ids)
    np.save("mask.npy", odd_mask)
    for words in ("both.safetensors", "named.npz", "unnamed.npz", "a=b.npy mask.npy", "mask=mask.npy a=b.npy"):
        for output, read in (("out.safetensors", load_file), ("out.npz", np.load)):
            command("run", tagger[1], *words.split(), "-o", output)
            found = [torch.as_tensor(read(output)[f"output_{n}"]) for n in range(2)]
            assert_close(found, list(tagger[0](ids, mask)), atol=1e-4, rtol=1e-4)


def test_a_bad_file_gets_one_line_that_names_the_cause(command, tagger, program, tmp_path):
    ids, mask = tagger_inputs()
    save_file({"ids": ids, "mask": mask}, "in.safetensors")
    np.savez("in.npz", ids=ids, mask=mask)
    for name, array in {"ids": ids, "mask": mask, "far": ids + 99, "text": ["a"], "objects": [{}]}.items():
        np.save(name, array)
    torch.save(mlp().state_dict(), "weights.pt")
    for file in (tmp_path / "in.safetensors", tmp_path / "in.npz", tmp_path / "ids.npy", program):
        (tmp_path / f"cut{file.suffix}").write_bytes(file.read_bytes()[:-30])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "notes.csv").write_text("1,2,3\n")
    (tmp_path / "pointer.pt2").write_text("version https://git-lfs.github.com/spec/v1\n")
    for words, cause in {
        "nothing.npy": "no file nothing.npy",
        ".": "is a folder",
        "empty.npy": "is empty",
        "cut.npy": "cut short",
        "cut.npz": "cut short",
        "cut.safetensors": "cut short",
        "notes.csv": "is not a .safetensors",
        "weights.pt": "other things than arrays",
        "text.npy": "not one of numbers",
        "objects.npy": "pickled",
        "ids.npy": "'mask' is missing",
        "in.npz ids.npy": "3 tensors were given",
        "in.npz in.safetensors": "given twice",
        "masks=mask.npy": "no input 'masks'",
        "ids=in.npz": "has 2 tensors",
        "mask.npy ids.npy": "'ids' must have the dtype int64",
        "far.npy mask.npy": "out of",
        "in.npz -o out.txt": "none of those",
        "in.npz -o out.npy": "has 2 outputs",
        "in.npz -o notes.csv/out.npz": "notes.csv",
        f"in.npz -o {tagger[1]}/model.safetensors": "would replace the weights",
        "in.npz --entry other": "no entry 'other'",
        "in.npz --weights in.safetensors": "is missing from",
    }.items():
        assert cause in command("run", tagger[1], *words.split(), status=2)
    for model, cause in {"nothing": "no export at", ".": "no manifest.json", "in.npz": "no manifest.json"}.items():
        assert cause in command("run", model, "in.npz", status=2)
    for file, cause in {
        "nothing.pt2": "no file",
        "cut.pt2": "cut short",
        "pointer.pt2": "Git LFS",
        "weights.pt": "is from torch.save",
        "in.npz": "has no program",
        "in.safetensors": "is not a .pt2",
    }.items():
        for words in (["export", "-o", "out"], ["explain"], ["verify"], ["bench"]):
            assert cause in command(*words, file, status=2)
    np.save("long.npy", torch.ones(65, 10))
    assert "must be torch.float32" in command("verify", program, "ids.npy", status=2)
    assert "can't run" in command("verify", program, "long.npy", status=2)
    assert not list(tmp_path.glob("out*"))


def test_odd_paths(command, tagger, capsys):
    np.savez("in.npz", *tagger_inputs())
    assert cli.main(["run", str(tagger[1]), "in.npz", "-o", "caf\udce9.npz"]) == 0
    assert "Written to caf\\udce9.npz" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        cli.main(["export", "model.pt2", "-o", ""])


def test_explain_verify_and_bench(command, program, tmp_path):
    np.save("x.npy", torch.randn(5, 10))
    report = command("explain", program, "x.npy", "-o", "report.html")
    assert 1 <= len(report["kernels"]) <= report["launches"] <= 2 and report["fallbacks"] == []
    assert report["kernels"][0]["name"] in (tmp_path / "report.html").read_text()
    assert command("verify", program)["launches"] >= 1
    times = command("bench", program, "--with", "export")["contenders"]
    assert list(times) == ["eager", "castiron", "export"] and times["export"]["distance"] < 1e-5


@pytest.mark.parametrize("name", ["explain", "verify", "bench"])
def test_a_missing_compiler_gets_one_line(command, program, monkeypatch, name):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CASTIRON_CACHE_DIR", "empty")
    assert "Install gcc" in command(name, program, status=2)


def test_results_that_differ_fail_the_check():
    right = torch.tensor([1, torch.inf, torch.nan])
    for other, agrees in ((right + 1e-6, True), (right + 1e-2, False), (right.nan_to_num(), False), (right[:2], False)):
        assert compare({"eager": lambda: lambda: right, "other": lambda x=other: lambda: x}).ok == agrees


def test_an_exports_dict_is_compared_with_eagers():
    x = torch.ones(2)
    assert not compare({"eager": lambda: lambda: {"a": x, "b": x}, "export": lambda: lambda: Fields(a=x, b=-x)}).ok


def test_state_that_runs_out_while_being_timed_is_bad_input():
    with pytest.raises(castiron.CastironError, match="repeats one call"):
        compare({"eager": lambda: [1, 2, 3].pop})


def test_doctor_says_how_to_fix_what_it_finds(command, monkeypatch, tmp_path):
    checks = command("doctor")["checks"]
    assert {"compiler", "CPU", "GPU", "driver", "Triton", "cache"} <= checks.keys()
    assert checks["compiler"]["status"] == checks["cache"]["status"] == "ok"
    assert (checks["GPU"]["status"] == "ok") == torch.cuda.is_available()
    (tmp_path / "file").touch()
    for variable, value, check, advice in (
        ("CC", "false", "compiler", "Install gcc"),
        ("CC", "no-such-compiler", "compiler", "Install gcc"),
        ("CASTIRON_CACHE_DIR", f"{tmp_path}/file/cache", "cache", "Set CASTIRON_CACHE_DIR"),
        ("CASTIRON_REMOTE_CACHE", f"unix://{tmp_path}/socket", "shared cache", "CASTIRON_REMOTE_CACHE_KEY"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            found = command("doctor", status=1)["checks"][check]
        assert found["status"] == "problem" and advice in found["detail"]


def test_run_takes_state_from_the_weights_that_it_is_given(command):
    model = type("Count", (torch.nn.Module,), {"forward": lambda self: self.count.add_(1) * 1})()
    model.register_buffer("count", torch.tensor(0))
    castiron.export(model, (), "out", archs=HERE)
    save_file({"count": torch.tensor(100)}, "later.safetensors")
    assert command("run", "out", "--weights", "later.safetensors")["outputs"]["output_0"]["values"] == 101
