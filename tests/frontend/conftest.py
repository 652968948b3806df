import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from castiron.ir.program import Invoke, all_steps
from castiron.jit.compile import compile_captured
from castiron.options import Options


def _copied(tensor, device):
    """With the same strides and offset."""
    memory = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    copy = memory.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return copy.detach().requires_grad_(tensor.requires_grad)


def _observed(fn, args, device):
    args = tree_map_only(torch.Tensor, lambda tensor: _copied(tensor, device), args)
    results = tree_leaves(fn(*args))
    inputs, outputs = ([x for x in leaves if torch.is_tensor(x)] for leaves in (tree_leaves(args), results))
    strides = [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in outputs if x.numel()]
    addresses = [x.untyped_storage().data_ptr() for x in inputs + outputs if x.numel()]
    roots, wrt = ([x for x in group if x.requires_grad] for group in (outputs, inputs))
    weights = [torch.linspace(0.5, 1.5, x.numel(), device=x.device).view(x.shape).to(x.dtype) for x in roots]
    gradients = torch.autograd.grad(roots, wrt, weights, allow_unused=True) if roots else ()
    return (results, inputs, gradients), (strides, [addresses.index(address) for address in addresses])


@pytest.fixture
def agrees(device):
    """Checks values, dtypes, strides, sharing, gradients and the inputs afterwards, for each tuple of arguments."""

    def check(fn, *calls, dynamic=False, fallbacks=(), tolerance=1e-4):
        seen = set()

        def watch(role, gm, code, run):
            operators = (step.operator for step in all_steps(code.program) if isinstance(step, Invoke))
            seen.update(op.name.split(".")[1] for op in operators if op.kind == "fallback")
            return run

        def backend(gm, inputs):
            return compile_captured(gm, inputs, Options(), watch)

        compiled = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)
        for args in calls:
            (got, got_memory), (want, want_memory) = _observed(compiled, args, device), _observed(fn, args, device)
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
            assert got_memory == want_memory
        assert seen == set(fallbacks)
        return compiled

    return check
