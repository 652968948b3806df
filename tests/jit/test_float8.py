"""Training with float8 linears, written as torchao writes them: each matmul quantises its own operands."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from castiron.ir.dtype import DType
from castiron.ir.graph import Reduce
from castiron.ir.partial import Partial
from castiron.ir.program import Invoke
from helpers.scheduling import check

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(params=["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


def quantised(x, dtype, dim):
    """Scales that are powers of two keep the results comparable."""
    largest, size = torch.finfo(dtype).max, x.abs().max() if dim is None else x.abs().amax(dim, keepdim=True)
    scale = (largest / size.float().clamp(min=1e-12)).log2().floor().exp2()
    return (x.float() * scale).clamp(-largest, largest).to(dtype), scale.reciprocal()


def matmul(a, b, by_rows, dtype=E4M3):
    (a, a_scale), (b, b_scale) = (
        quantised(a, dtype, -1 if by_rows else None),
        quantised(b, E4M3, 0 if by_rows else None),
    )
    a, b = a.reshape(-1, a.shape[-1]).contiguous(), b.t().contiguous().t()
    return torch._scaled_mm(a, b, a_scale.view(-1, 1) if by_rows else a_scale, b_scale, out_dtype=torch.bfloat16)


@torch._dynamo.allow_in_graph
class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, transposed, by_rows):
        ctx.save_for_backward(x, transposed)
        ctx.by_rows = by_rows
        return matmul(x, transposed, by_rows).view(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx, grad):
        (x, transposed), dtype = ctx.saved_tensors, E4M3 if ctx.by_rows else E5M2
        grad = grad.reshape(-1, grad.shape[-1])
        x_grad = matmul(grad, transposed.t(), ctx.by_rows, dtype).view(x.shape)
        return x_grad, matmul(grad.t(), x.reshape(-1, x.shape[-1]), ctx.by_rows, dtype).t(), None


def gated(x, gate, up, by_rows=False):
    return Linear.apply(x, gate.t(), by_rows) * Linear.apply(x, up.t(), by_rows)


def operands(batch=2):
    shapes = (batch, 16, 32), (48, 32), (48, 32)
    return [(torch.randint(-7, 8, shape) / 16).bfloat16().requires_grad_() for shape in shapes]


def saved_bytes(compiled):
    forward = compiled.programs[0]
    return [view for view in forward.returns if getattr(view, "dtype", None) is DType.F8E4M3]


def maxima(program):
    requests = (request for step in program.steps for request in getattr(step, "requests", ()))
    return sum(isinstance(x.node, Reduce) and x.node.op == "max" for each in requests for x in each.job.members)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_each_tensor_is_quantised_once_and_saved_as_bytes(gpu, dynamic):
    compiled = check(gated, operands(), *[operands(3)] * dynamic, machine=gpu, dynamic=dynamic, tolerance=2e-2)
    forward, backward = compiled.programs
    assert len(saved_bytes(compiled)) == maxima(forward) == 3 and maxima(backward) == 2
    calls = [step.operator for program in compiled.programs for step in program.steps if isinstance(step, Invoke)]
    assert all(call.kind == "library" for call in calls)


def test_scales_by_row(gpu):
    if gpu != "cuda" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch has no such product on the CPU")
    compiled = check(lambda *args: gated(*args, by_rows=True), operands(), machine=gpu, tolerance=2e-2)
    assert len(saved_bytes(compiled)) == 3


def test_checkpointed_work_is_still_recomputed(gpu):
    def region(*args):
        return checkpoint(gated, *args, use_reentrant=False)

    assert not saved_bytes(check(region, operands(), machine=gpu, tolerance=2e-2))


def test_the_maximum_of_a_norm_comes_from_its_kernel(gpu):
    def normalised(x, weight):
        y = F.rms_norm(x, weight.shape, weight)
        return y, y.abs().max(), y.amin((0, 1, 2), keepdim=True)

    compiled = check(normalised, [torch.randn(3, 50, 264), torch.randn(264)], machine=gpu)
    first, *rest = (launch.requests[0].job for launch in compiled.launches)
    assert not any(isinstance(member.node, Partial) for member in first.members)
    assert rest and all(slot.shape != (3, 50, 264) for job in rest for slot in job.slots)


@pytest.mark.gpu
@pytest.mark.parametrize("libraries", [False, True])
@pytest.mark.parametrize(("dtype", "fast"), [(E4M3, True), (E4M3, False), (E5M2, False)])
def test_large_matmuls(dtype, fast, libraries):
    def product(a, b, scale):
        (a, a_scale), (b, b_scale) = quantised(a * scale, dtype, None), quantised(b, E4M3, None)
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast)

    args = torch.randn(4096, 2048).bfloat16(), torch.randn(2048, 2048) / 256, torch.tensor(0.5)
    check(product, args, machine="cuda", tolerance=2e-2, libraries=libraries)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_large_steps_repeat(mode):
    shapes = (2, 2048, 2048), (4096, 2048), (4096, 2048)
    args = [(torch.randn(shape, device="cuda") / 8).bfloat16().requires_grad_() for shape in shapes]
    upstream, compiled = (
        torch.randn(2, 2048, 4096, device="cuda").bfloat16(),
        torch.compile(gated, backend="castiron", mode=mode),
    )
    wanted = torch.autograd.grad(gated(*args), args, upstream)
    for _ in range(4):
        found = torch.autograd.grad(compiled(*args), args, upstream)
        assert all((a - b).norm() < 0.03 * b.norm() for a, b in zip(found, wanted, strict=True))
