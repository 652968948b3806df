"""Exports from the side of C: its interface, its sources, and other machines."""

import os
import platform
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_model, save_file

import castiron
from castiron.exporting.machines import choose_machine
from castiron.targets.cpu.features import host_target
from helpers.exporting_cases import Tagger, check_tagger, export_mlp, export_tagger, mlp, run_example, tagger_inputs

HERE = Path(__file__).parent
# The Tagger as the first release exported it, less its sources. It must never be changed.
FORMAT_1 = HERE / "format_1.zip"
DLPACK = f"-isystem{Path(torch.__file__).parent}/include"
SANITIZE = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing) or platform.machine() != "x86_64", reason=f"needs x86-64, and {missing}")


def call(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs("readelf")
def test_the_library_needs_only_the_c_library_and_shows_only_its_interface(tagger):
    facts = call("readelf", "--wide", "--dynamic", "--segments", "--dyn-syms", tagger[1] / "libmodel.so")
    assert set(re.findall(r"NEEDED.*\[(\w+)", facts)) <= {"libc", "libm", "libdl", "libpthread", "ld"}
    assert re.search(r"GNU_STACK.* RW ", facts)
    shown = re.findall(r"GLOBAL +DEFAULT +\d+ (\w+)", facts)
    assert len(shown) == 13 and all(name.startswith("model_") for name in shown)


@needs()
def test_an_export_of_format_1_still_loads_and_its_manifest_is_still_written(tagger, tmp_path):
    with zipfile.ZipFile(FORMAT_1) as stored:
        load_model(model := Tagger(), stored.extract("model.safetensors", tmp_path))
    old, new, inputs = castiron.load(FORMAT_1), castiron.load(tagger[1]), tagger_inputs()
    torch.testing.assert_close(old(*inputs), model(*inputs))
    assert old.manifest.keys() <= new.manifest.keys() and old.manifest["entries"] == new.manifest["entries"]
    new.swap_weights(tmp_path / "model.safetensors")
    torch.testing.assert_close(new(*inputs), model(*inputs))


@needs("c++")
def test_a_cpp_host_of_the_first_header_gets_errors_and_never_a_crash(tagger, tmp_path):
    with zipfile.ZipFile(FORMAT_1) as stored:
        stored.extract("model.h", tmp_path)
    strict = ["-std=c++11", "-Wall", "-Wextra", "-Werror", "-pedantic", DLPACK, "-x", "c++"]
    call("c++", *strict, HERE / "host.c", "-I", tmp_path, "-L", tagger[1], "-lmodel", "-o", tmp_path / "host")
    call(tmp_path / "host", env={"LD_LIBRARY_PATH": str(tagger[1])})


@needs("clang")
def test_the_header_is_plain_c_that_msvc_hosts_can_include(tagger):
    strict = ["-fsyntax-only", "-ffreestanding", "-Wall", "-Wextra", "-Werror", "-Wno-unused-function", "-pedantic"]
    for language in (["-xc", "-std=c99"], ["-xc++", "-std=c++14"]):
        call("clang", "--target=x86_64-pc-windows-msvc", *strict, *language, tagger[1] / "model.h")


@needs("cc")
def test_two_models_link_into_one_host_whose_threads_allocate_nothing(tagger, tmp_path):
    folder = export_mlp(mlp(), tmp_path / "out", name="second", embed_weights=True, archs=[host_target().arch])
    places = (f"{flag}{place}" for place in (tagger[1], folder) for flag in ("-I", "-L", "-Wl,-rpath,"))
    call("cc", HERE / "two_models.c", *places, "-lmodel", "-lsecond", "-pthread", "-o", tmp_path / "host")
    assert call(tmp_path / "host", env={}) == "0 allocations, 0 wrong\n"


@needs("cmake", "make", "gcc")
def test_cmake_rebuilds_it_under_sanitizers_and_find_package_finds_it(tagger, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(host C)\nfind_package(model REQUIRED)\n"
        f'add_executable(host "{HERE}/host.c")\ntarget_link_libraries(host model::model)\n'
        f'target_compile_options(host PRIVATE "{DLPACK}")\n'
    )
    settings = ["-DCMAKE_C_COMPILER=gcc", "-DCMAKE_BUILD_TYPE=Debug", f"-DCMAKE_C_FLAGS={' '.join(SANITIZE)}"]
    call("cmake", "-S", tagger[1], "-B", tmp_path / "library", *settings)
    call("cmake", "--build", tmp_path / "library")
    call("cmake", "--install", tmp_path / "library", "--prefix", tmp_path / "prefix")
    check_tagger(tagger[0], [tmp_path / "prefix/bin/model_run"], tmp_path, env={"ASAN_OPTIONS": "detect_leaks=0"})
    call("cmake", "-S", tmp_path, "-B", tmp_path / "host", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix", *settings)
    call("cmake", "--build", tmp_path / "host")
    call(tmp_path / "host/host", env={})


@needs("cmake", "make", "cc")
def test_two_exports_can_be_parts_of_one_cmake_project(tagger, tmp_path):
    folder = export_mlp(mlp(), tmp_path / "out", name="second", archs=[host_target().arch])
    (tmp_path / "CMakeLists.txt").write_text(
        f'cmake_minimum_required(VERSION 3.16)\nproject(host C)\nadd_subdirectory("{tagger[1]}" first)\n'
        f'add_subdirectory("{folder}" second)\nadd_executable(host "{HERE}/two_models.c")\n'
        "target_link_libraries(host model::model second::second)\n"
    )
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build")


@needs("gcc")
def test_the_safetensors_reader_survives_fuzzing(tagger, tmp_path):
    sources = [HERE / "fuzz_safetensors.c", tagger[1] / "src/safetensors.c", tagger[1] / "src/system.c"]
    call("gcc", *SANITIZE, "-I", tagger[1] / "src", *sources, "-o", tmp_path / "fuzz", "-pthread", "-ldl")
    tensors = {"a": torch.ones(2, 3), 'b"\né😀': torch.ones(0, 4).bool(), "c": torch.tensor(1)}
    save_file(tensors, tmp_path / "seed", metadata={"key": "value"})
    rounds = int(os.environ.get("FUZZ_ROUNDS", 100_000))
    assert rounds // 100 < int(call(tmp_path / "fuzz", tmp_path / "seed", str(rounds))) < rounds // 2


@needs("qemu-x86_64")
def test_kernels_are_picked_for_the_cpu_at_load(tagger, tmp_path):
    runner = export_tagger(tagger[0], tmp_path / "out", archs=["x86-64-v3", "x86-64-v4"]) / "model_run"
    qemu, inputs = shutil.which("qemu-x86_64"), dict(zip(("ids", "mask"), tagger_inputs(), strict=True))
    check_tagger(tagger[0], [runner], tmp_path)
    done, _ = run_example([qemu, "-cpu", "Haswell", runner], tmp_path, inputs, "--repeat", "1")
    assert done.stdout.endswith("on x86-64-v3\n")
    done, _ = run_example([qemu, "-cpu", "Nehalem", runner], tmp_path, inputs)
    assert done.returncode == 1 and "this CPU lacks instructions of x86-64-v3" in done.stderr


@needs()
def test_the_best_kernels_of_this_machine_are_picked(tmp_path):
    """No emulator has AVX-512, so elsewhere only the bits that it asks of CPUID and XCR0 can be checked."""
    best, _ = choose_machine("cpu", ["x86-64-v3", "x86-64-v4+vnni+bf16+amx"], None).archs
    assert best.cpuid == (0x38D83201, 0xD0030128, 1 << 11, 1 << 5, 0x21, 0x600E6, 1 << 22 | 1 << 24 | 1 << 25)
    archs = ["x86-64", "x86-64-v3", "x86-64-v4"]
    folder = castiron.export(torch.nn.ReLU(), (torch.ones(100),), tmp_path / "out", archs=archs)
    assert castiron.load(folder).arch == host_target().arch


class Gram(torch.nn.Module):
    def forward(self, x):
        return torch._int_mm(x, x.t()) if x.dtype is torch.int8 else x @ x.t()


@needs()
@pytest.mark.parametrize(
    "dtype, best",
    [(torch.float32, [""]), (torch.int8, ["+vnni+amx", "+vnni", ""]), (torch.bfloat16, ["+bf16+amx", "+bf16", ""])],
)
def test_narrow_matmuls_get_their_instructions_by_default(dtype, best, tmp_path):
    x = torch.randint(-2, 3, (40, 48)).to(dtype)
    model = castiron.load(castiron.export(Gram(), (x,), tmp_path / "out"))
    assert model.manifest["archs"][: len(best) + 1] == [*(f"x86-64-v4{more}" for more in best), "x86-64-v3"]
    assert ("amx" in model.arch) == ("amx" in best[0] and "amx" in host_target().features)
    assert torch.equal(model(x).double(), x.double() @ x.double().T)


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_arm(tagger, tmp_path):
    runner = export_tagger(tagger[0], tmp_path / "out", archs=["armv8-a"]) / "model_run"
    command = [shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", runner]
    check_tagger(tagger[0], command, tmp_path, "--threads", "3")


@needs("x86_64-w64-mingw32-gcc", "x86_64-w64-mingw32-objdump")
def test_a_cuda_library_for_windows_needs_only_the_system(tmp_path):
    pytest.importorskip("triton")
    settings = {"target": "cuda", "archs": ["sm_89"], "platform": "windows"}
    folder = castiron.export(torch.nn.ReLU(), (torch.ones(100),), tmp_path / "out", **settings)
    facts = call("x86_64-w64-mingw32-objdump", "--private-headers", folder / "model.dll")
    assert set(re.findall(r"DLL Name: (\w+)", facts)) <= {"KERNEL32", "msvcrt"}
    assert set(re.findall(r"model_\w+", facts)) == set(re.findall(r"model_\w+", (folder / "model.def").read_text()))


@needs("x86_64-w64-mingw32-gcc", "wine", "wineserver")
def test_windows(tagger, tmp_path):
    folder = export_tagger(tagger[0], tmp_path / "模型 é", archs=["x86-64-v3"], platform="windows")
    assert "model_run" in (folder / "model.def").read_text()
    example = HERE.parents[1] / "examples/load_dll.c"
    call("x86_64-w64-mingw32-gcc", "-municode", "-I", folder, example, "-o", tmp_path / "load_dll.exe")
    env = os.environ | {"WINEPREFIX": f"{tmp_path}/wine", "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
    env["WINEDLLOVERRIDES"] = "mscoree,mshtml=d"  # or else it offers to download them
    try:
        check_tagger(tagger[0], ["wine", folder / "model_run.exe"], folder, "--threads", "3", env=env)
        listed = call("wine", tmp_path / "load_dll.exe", f"Z:{folder}/model.dll".replace("/", "\\"), env=env)
        assert listed.split() == "input ids input mask output output_0 output output_1".split()
    finally:
        subprocess.run(["wineserver", "--kill"], env=env)  # only the one for this prefix
        shutil.rmtree(tmp_path / "wine", ignore_errors=True)
