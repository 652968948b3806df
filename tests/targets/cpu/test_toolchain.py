"""Finding a compiler, keeping what it makes, and cleaning up after it."""

import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import pytest

from castiron.errors import InternalError, SetupError
from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Var
from castiron.ir.scalar import const
from castiron.targets.cpu import toolchain
from castiron.targets.cpu.features import host_target, machine_flags, named_target
from castiron.targets.cpu.printer import print_kernel
from helpers.handmade import kernel_of

HOST = host_target()


class Shelf(dict):
    def get(self, kind, key):
        return super().get((kind, key))

    def put(self, kind, key, data):
        self[kind, key] = data


def fill(value):
    task = Var("task", 4)
    return kernel_of(task, (), ir.Write(ir.Argument(0, DType.F32), task, const(value, DType.F32)))


def script(folder, text):
    path = folder / "my compiler"
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit 0\n{text}\n')
    path.chmod(0o755)
    return f"'{path}'"


def test_named_targets():
    assert named_target("x86-64-v4+bf16").vector_bytes == 64
    assert machine_flags(named_target("x86-64-v3+vnni")) == ["-march=x86-64-v3", "-mavxvnni"]
    for wrong in ("native", "armv8-a+vnni", ""):
        with pytest.raises(ValueError, match=r"x86-64-v4\[\+vnni\]\[\+bf16\]"):
            named_target(wrong)


def test_the_host_uses_the_cores_that_it_is_given():
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(cores)})
        assert host_target().processors == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_source_has_only_the_support_that_it_uses():
    source = print_kernel(fill(1), HOST, "exp_f32x8")
    assert "#include" not in source and "INLINE f32x8" not in source


def test_each_kernel_is_compiled_once(monkeypatch):
    shelf, built, build = Shelf(), [], toolchain._build
    monkeypatch.setattr(toolchain, "_build", lambda *args: built.extend(args[-1]) or build(*args))

    def compiled(*values):
        built.clear()
        binaries = toolchain.compile_kernels([fill(value) for value in values], HOST, shelf)
        return binaries, "".join(built).count("void test_")

    first, count = compiled(1, 2, 1)
    assert count == 2 and first[0] == first[2]
    again, count = compiled(3, 2)
    assert count == 1 and again[1] == first[1]

    for key in [key for key in shelf if key[0] == "cpu-library"]:
        shelf[key] = shelf[key][:-1]
    assert compiled(1)[1] == 1
    monkeypatch.setenv("CC", f"{toolchain.find_compiler()[0]} -g")
    assert compiled(1)[1] == 1


@pytest.mark.parametrize(
    "setting, message",
    [("no-such-cc -O1", "'no-such-cc', which was not found"), ("gcc '", "not a command"), ("false", "doesn't work")],
)
def test_a_bad_compiler_is_named(monkeypatch, setting, message):
    monkeypatch.setenv("CC", setting)
    with pytest.raises(SetupError, match=message):
        toolchain.compile_kernels([fill(1)], HOST, None)


@pytest.mark.parametrize(
    "version, found",
    [
        ("gcc (Debian 10.2.1-6) 10.2.1 20210110", "gcc 10.2.1"),
        ("x86_64-w64-mingw32-gcc (GCC) 10-win32 20210110", "gcc 10-win32"),
        ("Debian clang version 11.0.1-2", "clang 11.0.1"),
    ],
)
def test_an_old_compiler_is_told_the_version_needed(monkeypatch, tmp_path, version, found):
    (path := tmp_path / "cc").write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{version}"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CC", str(path))
    with pytest.raises(SetupError, match=f"is {found}, and castiron needs gcc 11 or clang 12 or later"):
        toolchain.compile_kernels([fill(1)], HOST, None)


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="apt install gcc"):
        toolchain.find_compiler()


def test_a_rejected_kernel_is_not_blamed_on_the_compiler(monkeypatch):
    monkeypatch.setenv("CC", f"{toolchain.find_compiler()[0]} -Darguments=0")
    with pytest.raises(InternalError, match="rejected a generated kernel"):
        toolchain.compile_kernels([fill(1)], HOST, None)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_flags_in_cc_reach_the_kernels(monkeypatch):
    monkeypatch.setenv("CC", "gcc -fsanitize=address")
    assert b"__asan_report_store4" in toolchain.compile_kernels([fill(1)], HOST, None)[0].image


def test_an_interrupt_leaves_nothing_behind(monkeypatch, tmp_path):
    (scratch := tmp_path / "tmp").mkdir()
    note = tmp_path / "pid"
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("CC", script(tmp_path, f'touch "$TMPDIR/x.o"; sleep 60 & echo $! > "{note}"; wait'))

    def interrupt():
        while not (note.exists() and note.read_text()):
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt, daemon=True).start()
            toolchain.compile_kernels([fill(1)], HOST, None)
    finally:
        signal.signal(signal.SIGINT, before)
    assert not list(scratch.iterdir())
    for _ in range(500):
        try:
            if Path(f"/proc/{int(note.read_text())}/stat").read_text().split()[2] == "Z":
                return
        except OSError:
            return
        time.sleep(0.01)
    pytest.fail("the compiler's child is still running")
