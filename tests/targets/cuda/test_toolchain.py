import sys
import tempfile
import threading

import pytest
import triton

from castiron.errors import SetupError
from castiron.ir.dtype import DType
from castiron.targets.cuda import assembler
from castiron.targets.cuda.features import named_target
from castiron.targets.cuda.toolchain import TooLargeError, compile_kernels, job_for, try_kernels
from helpers.cuda_cases import control, indices, product

HOPPER = named_target("sm_90")


class Shelf(dict):
    def get(self, kind, key):
        return super().get((kind, key))

    def put(self, kind, key, data):
        self[kind, key] = data


def test_targets():
    assert named_target("sm_90a", processors=114).processors == 114
    assert named_target("sm_80").features == frozenset()
    assert named_target("sm_120").features - {"pdl"} == {"fp8", "tma"}
    assert named_target("sm_130").shared_bytes == 99 << 10
    with pytest.raises(SetupError, match="sm_80"):
        named_target("sm_75")
    with pytest.raises(ValueError, match="hopper"):
        named_target("hopper")


def test_a_stored_kernel_is_not_compiled_again(monkeypatch):
    store, kernel = Shelf(), control(False).kernel
    first = compile_kernels([kernel, control(False).kernel], HOPPER, store)
    assert len(store) == 1 and first[0].threads == 128
    compile_kernels([kernel], named_target("sm_86"), store)
    assert len(store) == 2
    monkeypatch.delattr(assembler, "parse")
    assert compile_kernels([kernel], HOPPER, store) == first[:1]


def test_a_cubin_is_the_same_every_time():
    first, second = (compile_kernels([control(False).kernel], HOPPER)[0].image for _ in range(2))
    assert first == second and b"castiron-" not in first


def test_refusals_are_told_apart():
    kernels = [product(DType.BF16, 64, 128, 6).kernel, product(DType.BF16, 64, 2).kernel, control(False).kernel]
    large, shallow, fine = try_kernels(kernels, named_target("sm_89"))
    assert isinstance(large, TooLargeError) and "shared memory" in str(large)
    assert type(shallow) is assembler.AssemblyError
    assert fine.image
    with pytest.raises(assembler.AssemblyError) as refusal:
        compile_kernels(kernels[1:], named_target("sm_89"))
    assert refusal.value.kernels == (kernels[1],)


def test_a_kernel_that_is_too_large_gets_fewer_stages():
    target = named_target("sm_89")
    with pytest.warns(RuntimeWarning, match="simpler kernel.*shared memory") as caught:
        binaries = compile_kernels([product(dtype, 64, 128, 5).kernel for dtype in (DType.BF16, DType.F16)], target)
    assert len(caught) == 1 and all("num_stages=4" in binary.source for binary in binaries)


def test_the_assembler_may_refuse(tmp_path):
    with pytest.raises(assembler.AssemblyError, match="ptxas refused kernel castiron_case for sm_90"):
        assembler.to_cubin(job_for(control(False).kernel, HOPPER), "nonsense", tmp_path / "kernel")


def test_triton_must_be_usable(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.2.0")
    with pytest.raises(SetupError, match=r"found 3\.2\.0"):
        compile_kernels([], HOPPER)
    monkeypatch.setattr(triton, "__version__", "3.99.0")
    assert compile_kernels([], HOPPER) == []
    assembler._self_check.cache_clear()
    monkeypatch.delattr(triton.compiler.compiler, "make_backend")
    with pytest.raises(SetupError, match="3.99.0 fails its self-check.*make_backend"):
        compile_kernels([], HOPPER)
    assembler._self_check.cache_clear()
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(SetupError, match=r"castiron\[cuda\]"):
        compile_kernels([], HOPPER)


def test_an_interrupt_leaves_nothing_behind(monkeypatch, tmp_path):
    parse = assembler.parse

    def interrupt_the_second(job, path):
        if path.stem != "kernel0":
            raise KeyboardInterrupt
        return parse(job, path)

    monkeypatch.setattr(assembler, "parse", interrupt_the_second)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        compile_kernels([control(False).kernel, indices(False).kernel], HOPPER)
    assert not list(tmp_path.glob("castiron-*"))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("castiron-triton")]
