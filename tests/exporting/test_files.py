"""An export's files: weights, manifest, archives, and the programs that read them."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file
from torch.testing import assert_close

import castiron
from helpers.exporting_cases import HERE, Tagger, check_tagger, export_tagger, run_example, tagger_inputs


@pytest.fixture
def folder(tagger, tmp_path):
    return shutil.copytree(tagger[1], tmp_path / "moved é")


def agree(run, model):
    inputs = tagger_inputs(3, 9)
    assert_close(tuple(run(*inputs)), model(*inputs), atol=1e-4, rtol=1e-4)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_weights_have_state_dicts_names_and_tied_ones_are_stored_once(tagger):
    assert set(load_file(tagger[1] / "model.safetensors")) == {"unused", "embed.weight", "head.bias"}
    load_model(other := Tagger(), tagger[1] / "model.safetensors")
    assert_close(other.state_dict(), tagger[0].state_dict())


def test_damaged_weights_are_refused(tagger, folder):
    file, run = folder / "model.safetensors", castiron.load(tagger[1])
    whole = file.read_bytes()
    for damaged, words in (
        (whole[:-1], "cut short"),
        (whole[:5], "cut short"),
        (whole + b"0", "bytes after"),
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "'head.bias' is damaged"),
        (whole.replace(b"[50,16]", b"[16,50]"), r"must be float32 \[50, 16\], and is float32 \[16, 50\]"),
        (whole.replace(b'"head.bias"', b'"head.bath"'), "'head.bias' is missing"),
        (whole.replace(b'"dtype":', b'"dtype";'), "header is damaged"),
    ):
        file.write_bytes(damaged)
        for attempt in (lambda: castiron.load(folder), lambda: run.swap_weights(file)):
            with pytest.raises(castiron.CastironError, match=words):
                attempt()
    agree(run, tagger[0])


def test_any_plain_file_can_be_swapped_in_but_only_the_exported_one_starts_a_model(folder):
    run, other, file = castiron.load(folder), Tagger(), folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in other.state_dict().items()}
    save_file({"head.weight": tensors["head.weight"], "head.bias": tensors["head.bias"], "é": torch.ones(0)}, file)
    run.swap_weights(file)
    agree(run, other)
    save_file(tensors | {"head.weight": tensors["head.weight"] + 1}, file)
    with pytest.raises(castiron.CastironError, match="are one weight in this model, and differ"):
        run.swap_weights(file)
    save_file(tensors, file)
    with pytest.raises(castiron.CastironError, match="not the one that was exported"):
        castiron.load(folder)


def test_the_example_runs_from_a_moved_folder_and_exits_2_on_bad_input(tagger, folder):
    check_tagger(tagger[0], [folder / "model_run"], folder, "--threads", "3")
    ids, mask = tagger_inputs()
    for inputs, words in (
        ({"ids": ids}, "missing: mask"),
        ({"ids": ids, "mask": mask, "masks": mask.clone()}, "no such input: masks"),
        ({"ids": ids.int(), "mask": mask}, "dtype int64"),
        ({"ids": ids + 99, "mask": mask}, "out of"),
    ):
        done, _ = run_example([folder / "model_run"], folder, inputs)
        assert done.returncode == 2 and words in done.stderr and done.stderr.count("\n") == 1


def test_exporting_again_replaces_only_the_old_export_and_only_on_success(tagger, folder, monkeypatch):
    def replace_all_but_the_new_weights(source, place, replace=os.replace):
        if place == folder / "model.safetensors" and "export" in source.parts:
            raise OSError("the disk failed")
        replace(source, place)

    (folder / "notes.txt").write_text("mine")
    old, before, other = castiron.load(folder), contents(folder), Tagger()
    with monkeypatch.context() as patch:
        patch.setenv("CC", "false")
        with pytest.raises(castiron.SetupError, match="could not build"):
            export_tagger(other, folder, archs=HERE)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_all_but_the_new_weights)
        with pytest.raises(OSError, match="disk"):
            export_tagger(other, folder, archs=HERE)
    with pytest.raises(castiron.CastironError, match="holds one export, and .* has 'model'"):
        export_tagger(other, folder, archs=HERE, name="second")
    assert contents(folder) == before
    changed = "main.c", "model.safetensors", "src/core.c"
    for label in changed:
        (folder / label).write_text("mine")
    with pytest.warns(UserWarning, match="was changed, so it is kept"):
        export_tagger(other, folder, archs=HERE, embed_weights=True)
    assert {file.read_text() for file in folder.rglob("*.old1")} == {"mine"}
    assert all((folder / f"{label}.old1").exists() for label in changed)
    agree(castiron.load(folder), other)
    agree(old, tagger[0])
    assert (folder / "notes.txt").exists() and not (folder / "model.safetensors").exists()
    (folder / "manifest.json").unlink()
    with pytest.raises(castiron.CastironError, match="not from an earlier export"):
        export_tagger(other, folder, archs=HERE)


def test_load_refuses_what_it_cannot_trust(folder):
    facts = json.loads((folder / "manifest.json").read_text())
    for change, words in (
        ({"format_version": 2}, "format version 2"),
        ({"library": "../libmodel.so"}, "damaged"),
        ({"files": facts["files"] | {"../x": ""}}, "outside the export"),
        ({"files": facts["files"] | {"libmodel.so": "0"}}, "checksum is wrong"),
        ({"platform": "windows"}, "is for windows"),
        ({"entries": [{}]}, "damaged"),
    ):
        (folder / "manifest.json").write_text(json.dumps(facts | change))
        with pytest.raises(castiron.CastironError, match=words):
            castiron.load(folder)
    with pytest.raises(castiron.CastironError, match="not an exported folder or .zip"):
        castiron.load(folder / "main.c")


def test_a_zip_of_the_folder_loads(tagger, folder):
    agree(castiron.load(shutil.make_archive(folder, "zip", folder.parent, folder.name)), tagger[0])


def test_numpy_needs_no_pytorch(tagger):
    script = (
        "import castiron, numpy, sys; "
        "castiron.load(sys.argv[1])(numpy.ones((1, 2), 'int64'), numpy.ones((1, 2), bool)); "
        "assert 'torch' not in sys.modules"
    )
    source = Path(castiron.__file__).parents[1]
    subprocess.run([sys.executable, "-c", script, tagger[1]], check=True, cwd=source)


def test_aotinductors_loader_runs_a_pt2(tagger, tmp_path):
    model, (ids, mask) = tagger[0], tagger_inputs(4, 4)
    with warnings.catch_warnings(action="ignore"):
        run = torch._inductor.aoti_load_package(str(export_tagger(model, tmp_path / "model.pt2", archs=HERE)))
        with pytest.raises(RuntimeError):
            run(ids + 50, mask)
        assert_close(tuple(run(ids.T, mask)), model(ids.T, mask), atol=1e-4, rtol=1e-4)


FORKING = """
import castiron, numpy, os, sys
run, inputs = castiron.load(sys.argv[1], threads=3), (numpy.ones((200, 64), "int64"), numpy.ones((200, 64), bool))
for calls in (0, 1):  # before the parent has threads, and after
    [run(*inputs) for _ in range(calls)]
    if not os.fork():
        print(len({run(*inputs)[0].tobytes() for _ in range(3)}), len(os.listdir("/proc/self/task")), flush=True)
        del run
        os._exit(0)
    assert os.wait()[1] == 0
"""


def test_a_forked_child_gets_threads_of_its_own(tagger):
    command, source = [sys.executable, "-c", FORKING, tagger[1]], Path(castiron.__file__).parents[1]
    assert subprocess.check_output(command, cwd=source, text=True, timeout=300) == "1 3\n1 3\n"


def test_a_bad_setting_is_not_blamed_on_the_files(tagger):
    with pytest.raises(ValueError, match="device must be a number"):
        castiron.load(tagger[1], device="cuda:0")
