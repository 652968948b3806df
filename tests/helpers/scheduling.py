"""Runs a function through the compiler for a chosen machine, and shows the Programs that were made."""

from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from castiron.cache.store import open_store
from castiron.compat.autograd import through_autograd
from castiron.frontend.lower import lower_graph
from castiron.frontend.randomness import functionalize_random
from castiron.frontend.stride_corrections import stride_corrections
from castiron.interpret.program import run_program
from castiron.ir.program import Launch
from castiron.jit.attention import plan_attention
from castiron.jit.attention_tracing import deferring_attention
from castiron.jit.code import Code
from castiron.jit.joint_loss import gradients_in_forward
from castiron.jit.machine import target_for
from castiron.jit.partition import partition
from castiron.jit.saved_layouts import SavedLayouts
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.targets.cuda.features import named_target


class Compiled:
    """`machine` is "cpu", "cuda", "interpreted-cpu", or "interpreted-gpu": a GPU's schedule, run on CPU tensors."""

    def __init__(self, fn, machine, dynamic=False, checks=None, **options):
        self.machine, self.checks, self.programs = machine, checks, []
        self.options = Options(verify=True, **options)
        self.targets = {
            "cpu": named_target("sm_90", processors=4) if machine == "interpreted-gpu" else target_for("cpu")
        }
        self.targets |= {"cuda:0": target_for("cuda:0")} if machine == "cuda" else {}
        self.run = torch.compile(fn, backend=self._backend, dynamic=dynamic, fullgraph=True)

    def _backend(self, gm, inputs):
        with deferring_attention(self.options, self.targets.get):
            return through_autograd(gm, inputs, self._compile, self._partition, decompositions=stride_corrections())

    def _partition(self, joint, inputs, **settings):
        functionalize_random(joint)
        plan_attention(joint, self.options, self.targets.get, settings["num_fwd_outputs"])
        gradients_in_forward(joint, self.targets)
        forward, backward = partition(joint, inputs, **settings)
        self.saved = SavedLayouts(backward, settings["num_fwd_outputs"])
        return forward, backward

    def _compile(self, gm, inputs, role):
        targets = self.targets
        if role == "inference":
            functionalize_random(gm)
            plan_attention(gm, self.options, self.targets.get)
        graph = replace(lower_graph(gm, inputs, self.options, targets), is_backward=role == "backward")
        if role == "forward":
            graph = self.saved.join(gm, graph, lambda *backward: lower_graph(*backward, self.options, targets))
        donated = range(graph.arguments) if role == "backward" and self.options.cuda_graphs else ()
        program = compile_graph(graph, self.options, targets, self.checks, donated)
        if role == "forward":
            self.saved.adopt(gm, program)
        self.programs.append(program)
        executable = (
            None
            if self.machine.startswith("interpreted")
            else Code(program, None, self.options, targets).load(open_store())
        )
        return lambda args: executable(args) if executable else run_program(program, args, targets)

    @property
    def launches(self):
        return [step for program in self.programs for step in program.steps if isinstance(step, Launch)]


def _copy(tensor, device):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _observe(fn, args, device):
    args = tree_map_only(torch.Tensor, lambda tensor: _copy(tensor, device), args)
    outputs = tree_leaves(fn(*args))
    wrt = [arg for arg in tree_leaves(args) if isinstance(arg, torch.Tensor) and arg.requires_grad]
    if wrt:
        weights = torch.linspace(0.5, 1.5, outputs[0].numel(), device=device).view(outputs[0].shape)
        outputs += torch.autograd.grad(outputs[0], wrt, weights.to(outputs[0].dtype))
    return outputs, args


def check(fn, *calls, machine, dynamic=False, tolerance=1e-4, **options):
    """Compares results, gradients and the inputs afterwards with eager's, for each tuple of arguments."""
    compiled, device = Compiled(fn, machine, dynamic, **options), "cuda" if machine == "cuda" else "cpu"
    for args in calls:
        got, want = _observe(compiled.run, args, device), _observe(fn, args, device)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    return compiled
