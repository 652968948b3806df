"""The runtime's use of the CUDA driver, with no GPU. It runs in a process of its own, which loads a mock libcuda."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from castiron.compat import tensors
from castiron.errors import CastironError
from castiron.ir.kernel import can_fail
from castiron.runtime.executable import Executable
from castiron.targets.binary import Binary
from castiron.targets.cpu.features import host_target
from castiron.targets.cpu.toolchain import compile_kernels
from helpers import runtime_cases as cases


@pytest.mark.skipif(torch.version.cuda is not None, reason="this PyTorch would load the real driver")
def test_against_a_mock_driver(tmp_path):
    cases.build_mock_driver(tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def main(folder):
    driver, current, allocated = ctypes.CDLL("libcuda.so.1"), threading.local(), []

    def exchange(gpu):  # like cudaSetDevice, which PyTorch skips when the device is already the current one
        previous, current.gpu = getattr(current, "gpu", 0), gpu
        if previous != gpu:
            driver.cuCtxSetCurrent(ctypes.c_void_p(gpu + 1))
        return previous

    def empty(shape, strides, dtype):
        allocated.append((torch.empty_strided(shape, strides, dtype=dtype), current.gpu))  # queued work needs it
        return allocated[-1][0]

    def build(kernels, device):
        for kernel, binary in zip(kernels, compile_kernels(kernels, host_target(), None), strict=True):
            path = folder / f"{binary.symbol}.so"
            if not path.exists():
                path.write_bytes(binary.image)
            image = f"{len(kernel.arguments)} {len(kernel.sizes)} {can_fail(kernel):d} {path}".encode()
            yield Binary("", image, binary.symbol, threads=128, shared_bytes=100_000, scratch_bytes=128)

    def finished(results):
        driver.mock_finish()
        return results[0].tolist()

    mocks = {"empty_cuda": empty, "enter_device": exchange, "leave_device": exchange, "stream": lambda gpu: 70 + gpu}
    functions = tensors.python_functions() | mocks
    tensors.python_functions = lambda: functions
    waits = ctypes.c_int.in_dll(driver, "mock_waits")
    x, bad = torch.arange(2, 7), torch.tensor([1, -1])

    for gpu in (0, 1):
        run = Executable(cases.plus(f"cuda:{gpu}", 3), build)
        assert finished(run([x])) == [5, 6, 7, 8, 9]
        assert ctypes.c_void_p.in_dll(driver, "mock_stream").value == 70 + gpu
        assert (allocated[-1][0].numel(), allocated[-1][1], current.gpu) == (5 * 128, gpu, 0)
        with ThreadPoolExecutor(1) as fresh:
            assert finished(fresh.submit(run, [x]).result()) == [5, 6, 7, 8, 9]
        assert finished(run([x[:0]])) == []

    assert waits.value == 0
    with pytest.raises(IndexError, match="model.py:7"):
        run([bad])
    assert finished(run([x])) == [5, 6, 7, 8, 9]

    # The host waits for the launch that can raise, and runs ahead of the one after it.
    program = cases.plus("cuda:0", 3)
    allocate, first, release = program.steps
    second = replace(first, buffers=(1, 1), failures=(replace(cases.BAD_INDEX, on_gpu="traps"),))
    run = Executable(replace(program, steps=(allocate, first, second, release)), build)
    waits.value = 0
    results = run([x])
    assert (results[0].tolist(), driver.mock_queued(), waits.value) == ([5, 6, 7, 8, 9], 1, 0)
    assert finished(results) == [8, 9, 10, 11, 12]

    run = Executable(replace(program, steps=(allocate, replace(second, buffers=(0, 1)), release)), build)
    finished(run([bad]))  # a real GPU would have stopped the context
    with pytest.warns(RuntimeWarning, match=r"(?s)model.py:7.*trapped"):
        del run
        gc.collect()

    assert finished(Executable(cases.read_back("cuda:0"), build)([x])) == [3, 4]
    assert waits.value == 1
    count_up = Executable(cases.count_up("cuda:0"), build)
    assert finished(count_up([x, 5])) == [5, 6, 7, 8, 9]
    with pytest.raises(IndexError, match="model.py:7"):
        count_up([bad, 5])
    with pytest.raises(CastironError, match="could not use GPU 2"):
        Executable(cases.plus("cuda:2", 3), build)
    with pytest.raises(CastironError, match="invalid image"):
        Executable(cases.plus("cuda:0", 3), lambda kernels, device: [Binary("", b"?", "f")])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
