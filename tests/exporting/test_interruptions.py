"""Kills, Ctrl-C, forks and other threads, beside an export or a call of one."""

import itertools
import os
import shutil
import signal
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import castiron
from castiron.exporting import install
from helpers.exporting_cases import HERE, exported, module

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
X = torch.ones(2)


def exit_code_of(call):
    if not (child := os.fork()):
        code = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            torch.set_num_threads(1)
            call()
            code = 0
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def files_of(folder):
    found = (file for file in (*folder.iterdir(), *folder.glob("src/*")) if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_folder_holds_the_old_export_or_the_new_at_every_instant(number, tmp_path):
    old, new = (castiron.export(nn.Linear(2, 2), (X,), tmp_path / f"{n}", archs=HERE, embed_weights=n) for n in (0, 1))
    for folder in (old, new):  # a few files are enough
        for file in sorted(folder.glob("src/*"))[2:]:
            file.unlink()
    sides, seen = [files_of(folder) | {"notes.txt": b"mine"} for folder in (old, new)], set()
    folder, fresh = tmp_path / "out", tmp_path / "fresh"

    def replace():
        shutil.rmtree(fresh, ignore_errors=True)
        shutil.copytree(new, fresh)
        return lambda: install.move_into_place(fresh, {label: fresh / label for label in files_of(fresh)}, folder)

    def stopped_at(step, move):
        steps = itertools.count()

        def stopping(function):
            def call(*args, **kwargs):
                function(*args, **kwargs)
                if next(steps) == step:
                    signal.raise_signal(number)

            return call

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for name in ("replace", "rename", "link", "symlink", "unlink"):
            setattr(os, name, stopping(getattr(os, name)))
        move()

    for step in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        (shutil.copytree(old, folder) / "notes.txt").write_text("mine")
        move = replace()
        if exit_code_of(lambda: stopped_at(step, move)) == 0:  # noqa: B023
            break
        seen.add(sides.index(files_of(folder)))
        assert castiron.load(folder)(X).shape == (2,)
        replace()()
        assert files_of(folder) == sides[1] and not any(x.is_symlink() or x.name[0] == "." for x in folder.rglob("*"))
    assert seen == {0, 1}


@pytest.mark.parametrize("suffix", [".zip", ".pt2"])
def test_only_an_untouched_archive_of_castirons_is_replaced(suffix, tmp_path):
    def export():
        return castiron.export(nn.Linear(2, 2), (X,), path, archs=HERE).read_bytes()

    def is_refused(words):
        before = path.read_bytes()
        with pytest.raises(castiron.CastironError, match=f"won't replace .*{words}"):
            export()
        return path.read_bytes() == before

    (path := tmp_path / f"out{suffix}").touch()
    assert export() != export()
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("mine.txt", "x")
    assert is_refused("mine.txt was added")
    with path.open("wb") as file:
        torch.export.save(torch.export.export(nn.ReLU(), (X,)), file)
    assert is_refused("not an export")
    path.write_text("notes")
    assert is_refused("not an export")


def test_ctrl_c_ends_a_loop_and_the_model_works_afterwards(tmp_path):
    def forward(self, x, n):
        return torch.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x + 1), (torch.tensor(0), x))[1]

    def interrupt_twice():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(2):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                run(X, torch.tensor(10**15))
            assert run(X, torch.tensor(3)).tolist() == [4, 4]

    run = exported(tmp_path, module(forward), (X, torch.tensor(3)))
    assert exit_code_of(interrupt_twice) == 0


@contextmanager
def calling_meanwhile(call):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0005):
            call()

    with ThreadPoolExecutor(1) as other:
        done = other.submit(repeat)
        try:
            yield
        finally:
            stop.set()
    done.result()


def test_a_child_forked_during_a_call_has_whole_state(tmp_path):
    def forward(self, x):
        return self.total.add_((x @ x)[0]).clone()

    def check():
        assert len(run(x).unique()) == 1

    x = torch.ones(500, 500)
    run = exported(tmp_path, module(forward, total=torch.zeros(500)), (x,))
    with calling_meanwhile(lambda: run(x)):
        for _ in range(5):
            time.sleep(0.01)
            assert exit_code_of(check) == 0


def test_other_threads_run_while_one_exports(tmp_path):
    compiled, layer = torch.compile(lambda x: x.sin() + 1, backend="castiron"), nn.Linear(2, 2)
    expected = layer(compiled(X))
    with calling_meanwhile(lambda: torch.testing.assert_close(layer(compiled(X)), expected)):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(9)))
        torch.testing.assert_close(exported(tmp_path, model, (X,))(X), model(X))
