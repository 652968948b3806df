"""With no GPU, a training step's GPU schedule runs in the interpreter, and its kernels assemble for every arch."""

import pytest
import torch
import torch.nn.functional as F
from torch._functorch.aot_autograd import aot_function

from castiron.frontend.lower import lower_graph
from castiron.interpret.program import run_program
from castiron.ir.program import Invoke, Launch
from castiron.ir.verify import verify_program
from castiron.jit.partition import partition
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.targets.cuda.features import named_target
from castiron.targets.cuda.toolchain import compile_kernels


def loss(table, scale, weight, tokens):
    hidden = F.layer_norm(F.embedding(tokens, table), scale.shape, scale)
    return F.cross_entropy(F.gelu(hidden @ weight).float(), tokens)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_a_training_step(arch):
    targets, steps = {"cpu": named_target(arch)}, []

    def compiler(gm, inputs):
        options = Options(libraries=False)
        program = compile_graph(lower_graph(gm, inputs, options, targets), options, targets)
        verify_program(program, targets)
        steps.extend(program.steps)

        def run(args):
            return run_program(program, args, targets)

        run._boxed_call = True
        return run

    weights = [(torch.randn(shape) / 2).bfloat16().requires_grad_() for shape in [(50, 72), (72,), (72, 50)]]
    tokens = torch.randint(50, (40,))
    losses = [fn(*weights, tokens) for fn in (aot_function(loss, compiler, partition_fn=partition), loss)]
    found, expected = ([value, *torch.autograd.grad(value, weights)] for value in losses)
    for a, b in zip(found, expected, strict=True):
        assert (a.float() - b.float()).norm() < 0.02 * b.float().norm()

    assert not any(isinstance(step, Invoke) for step in steps)
    kernels = [step.variants[0].kernel for step in steps if isinstance(step, Launch)]
    assert all(binary.image.startswith(b"\x7fELF") for binary in compile_kernels(kernels, targets["cpu"]))
