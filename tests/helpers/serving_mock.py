"""A GPU made of the mock driver and CPU kernels, with enough of PyTorch's allocator and streams to capture graphs."""

import contextlib
import ctypes
from dataclasses import replace

import torch

from castiron.compat import cuda_graphs, tensors
from castiron.compat.autograd import through_autograd
from castiron.frontend.randomness import functionalize_random
from castiron.ir.kernel import can_fail
from castiron.ir.program import Invoke, Launch
from castiron.jit.aten import compile_aten
from castiron.jit.autograd import autograd_adapter
from castiron.jit.partition import partition
from castiron.options import parse_options
from castiron.serving.cuda_graphs import GraphedExecutable
from castiron.serving.training import training_roles
from castiron.targets.binary import Binary
from castiron.targets.cpu.features import host_target
from castiron.targets.cpu.toolchain import compile_kernels

GPU, STREAM = "cuda:0", 70


def alias(tensor):
    """The same memory, without keeping it allocated."""
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, 1 << 30)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


class MockGpu:
    def __init__(self, folder):
        self.folder, self.driver, self.stream = folder, ctypes.CDLL("libcuda.so.1"), STREAM
        self.blocks, self.callbacks = {}, []
        ctypes.c_int.in_dll(self.driver, "mock_at_once").value = 1
        functions = tensors.python_functions() | {"empty_cuda": self.empty, "stream": lambda gpu: self.stream}
        functions |= dict.fromkeys(("enter_device", "leave_device"), lambda gpu: 0)
        tensors.python_functions = lambda: functions
        machine = self

        class Pool:
            def __init__(self, gpu, stream):
                self.stream, self.lock = stream, cuda_graphs.threading.Lock()

            @contextlib.contextmanager
            def in_use(self):
                machine.stream = self.stream
                yield
                machine.stream = STREAM

        cuda_graphs.GraphPool = Pool
        cuda_graphs.current_stream = lambda gpu: self.stream
        cuda_graphs.is_capturing = lambda gpu: False
        cuda_graphs.new_storage = lambda gpu, size: torch.UntypedStorage(size).fill_(0xFF)

    def empty(self, shape, strides, dtype):
        """Like the caching allocator, it hands a freed block out again on the same stream."""
        size = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().nbytes()
        blocks = self.blocks.setdefault((self.stream, size), [])
        block = next((block for block in blocks if torch._C._storage_Use_Count(block._cdata) == 1), None)
        if block is None:
            blocks.append(block := torch.UntypedStorage(size))
        return torch.empty(0, dtype=dtype).set_(
            block.fill_(0xFF) if self.stream == STREAM else block, 0, shape, strides
        )

    def synchronize(self):
        if self.stream != STREAM and self.driver.cuStreamSynchronize(ctypes.c_void_p(self.stream)):
            raise RuntimeError("operation not permitted when stream is capturing")

    def build(self, kernels, device):
        for kernel, binary in zip(kernels, compile_kernels(kernels, host_target(), None), strict=True):
            path = self.folder / f"{hash(binary.image)}.so"
            if not path.exists():
                path.write_bytes(binary.image)
            image = f"{len(kernel.arguments)} {len(kernel.sizes)} {can_fail(kernel):d} {path}".encode()
            yield Binary("", image, binary.symbol, threads=128)

    def _launch(self, function, values, results):
        """Queues a call that goes by addresses alone, as a library's kernel does."""
        values = [alias(x) if isinstance(x, torch.Tensor) else x for x in values]
        results = list(map(alias, results))

        def work():
            with torch.no_grad():
                for result, value in zip(results, function(*values), strict=True):
                    result.copy_(value)

        self.callbacks.append(ctypes.CFUNCTYPE(None)(work))
        self.driver.mock_library_launch(self.callbacks[-1], ctypes.c_void_p(self.stream))
        self.driver.mock_finish()

    def _host(self, host):
        def function(*values):
            samples = host.function(*(x.clone() if isinstance(x, torch.Tensor) else x for x in values))
            results = [self.empty(x.shape, x.stride(), x.dtype) for x in samples]
            self._launch(host.function, values, results)
            return results

        if "matmul" in host.name:
            function.into = lambda result, *values: self._launch(host.function, values, [result]) or ()
        function.function = host.function
        is_library = "matmul" in host.name or "library" in host.name
        return replace(host, function=function, kind="library" if is_library else host.kind)

    def _moved(self, step):
        if isinstance(step, Launch):
            return replace(step, device=GPU)
        if isinstance(step, Invoke) and step.operator.name.startswith("serving."):
            return replace(step, operator=self._host(step.operator))
        return step

    def backend(self, gm, inputs, mode=None, options=None):
        options, training = parse_options(mode, options), {}

        def split(*args, **named):
            training.update(training_roles(named["num_fwd_outputs"]))
            return partition(*args, **named)

        def compile_one(aten, inputs, role):
            if role == "inference":
                functionalize_random(aten)
            program = compile_aten(aten, inputs, options, is_backward=role == "backward").program
            buffers = tuple(replace(buffer, device=GPU) for buffer in program.buffers)
            program = replace(program, buffers=buffers, steps=tuple(map(self._moved, program.steps)))
            graphed = GraphedExecutable(program, options, {GPU: host_target()}, self.build, None, training.get(role))
            return autograd_adapter(aten, role)(program, graphed.run)

        return through_autograd(gm, inputs, compile_one, split)
