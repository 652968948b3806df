"""Random matmuls, convolutions, attention and experts, each with a random plan, against float64.

PYTHONPATH=tests python -m helpers.random_templates MACHINE FIRST LAST
MACHINE is cpu, cuda, or an architecture to emulate.
"""

import contextlib
import random
import sys
import traceback
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import castiron
from castiron.passes.matmul import select
from castiron.passes.matmul.costs import plans_for
from castiron.targets.cuda.features import named_target
from helpers import scheduling
from helpers.experts_cases import layer, tokens
from tools.emulator import shared_emulator

FLOATS = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
SIZES = (1, 2, 3, 4, 7, 8, 16, 17, 24, 32, 33, 48, 64, 64, 65, 72, 96, 100, 128, 128, 130, 192, 256, 264, 384, 520)
ENDINGS = (
    lambda y: y,
    F.gelu,
    lambda y: y.relu().mT.contiguous(),
    lambda y: y * y[..., :1].sign(),
    lambda y: y.float().sum(-1),
    lambda y: (y, y.flatten()[::3] + 1),
)


def tensor(pick, dtype, *shape, gradient=False):
    """In one of several layouts."""
    order, room = list(range(len(shape))), list(shape)
    if pick.random() < 0.4:
        pick.shuffle(order)
    room[order[-1]] += (padding := pick.choice((0, 0, 0, 0, 1, 8)))
    whole = torch.randn([room[dim] for dim in order]) * (1 if dtype.is_floating_point else 30)
    whole = whole.to(dtype).permute([order.index(dim) for dim in range(len(shape))])
    return whole.narrow(order[-1], pick.choice((0, padding)), shape[order[-1]]).requires_grad_(gradient)


def product(pick, dtype, gradient):
    (m, n), k, ending = pick.choices(SIZES, k=2), pick.choice((*SIZES, 1000, 2048, 4104)), pick.choice(ENDINGS)
    batch, kind = pick.choice(((), (), (), (2,), (3, 2))), pick.choice(("plain", "linear", "gated", "three", "int8"))
    if kind == "int8":
        args = tensor(pick, torch.int8, m, k), tensor(pick, torch.int8, k, n), tensor(pick, dtype, n)
        return lambda a, b, scale: ending(torch._int_mm(a, b).to(scale.dtype) / 4096 * scale), args

    def make(*shape):
        return tensor(pick, dtype, *shape, gradient=gradient)

    if kind == "plain":
        return lambda a, b: ending(a @ b), (make(*batch, m, k), make(*batch[pick.randint(0, 2) :], k, n))
    if kind == "linear":
        return lambda x, w, bias: ending(F.linear(x, w, bias)), (make(*batch, m, k), make(n, k), make(n))
    if kind == "gated":
        return lambda x, a, b: F.silu(F.linear(x, a) / 16) * F.linear(x, b), (make(m, k), make(n, k), make(n, k))
    args = make(m, k), *(make(pick.choice((64, 128, 192)), k) for _ in range(3))
    return lambda x, *weights: [F.linear(x, w).flip(0) for w in weights], args


def convolution(pick, dtype, gradient):
    dims, groups, turned = pick.choice((1, 2, 2, 2, 3)), pick.choice((1, 1, 1, 2, 8)), pick.random() < 0.2
    inputs, outputs = (groups * pick.choice((1, 3, 4, 8, 16, 20, 64)[: 7 if groups == 1 else 5]) for _ in range(2))
    taps, strides, dilations = (pick.choices(x, k=dims) for x in ((1, 1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 1, 2)))
    padding = [pick.randint(0, (n - 1) * step) for n, step in zip(taps, dilations, strict=True)]
    sizes = [(n - 1) * step + pick.randint(1, (70, 18, 5)[dims - 1]) for n, step in zip(taps, dilations, strict=True)]
    channels = (inputs, outputs // groups) if turned else (outputs, inputs // groups)
    shapes = (pick.choice((1, 2, 3)), inputs, *sizes), (*channels, *taps), (outputs,)
    args = [tensor(pick, dtype, *shape, gradient=gradient) for shape in shapes]
    ending, settings = pick.choice(ENDINGS), (strides, padding, dilations, turned, [0] * dims, groups)
    return lambda x, w, bias: ending(torch.convolution(x, w, bias, *settings)), args


def network(pick, dtype, gradient):
    """A few convolutions with what lies between them in real networks, and always with gradients."""
    dims, channels = pick.choice((1, 2, 2, 2, 3)), pick.choice((3, 8, 12, 16, 40))
    sizes = [pick.randint(*((40, 200), (7, 15), (4, 6))[dims - 1]) for _ in range(dims)]
    args, layers = [tensor(pick, dtype, pick.choice((1, 2, 5)), channels, *sizes, gradient=pick.random() < 0.5)], []
    pool, mode = getattr(F, f"avg_pool{dims}d"), pick.choice(("nearest", ("linear", "bilinear", "trilinear")[dims - 1]))
    convolve, ones, margins = getattr(F, f"conv{dims}d"), (..., *[None] * dims), [1, 2] * dims
    between = (
        lambda x, w, b: F.silu(F.batch_norm(x, None, None, w, b, True)),
        lambda x, w, b: F.batch_norm(x, None, None, w, None, True) + x * b.mean(),
        lambda x, w, b: F.gelu(F.group_norm(x, 4, w, b)),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b).tanh(),
        lambda x, w, b: F.layer_norm(x.movedim(1, -1), w.shape, w, b).movedim(-1, 1),
        lambda x, w, b: x * (x.flatten(2).mean(2) * w + b).sigmoid()[ones],
        lambda x, w, b: torch.cat([x[:, :4] * w[0], pool(x.float(), 3, 1, 1)[:, 4:].to(x.dtype) + b[0]], 1),
        lambda x, w, b: F.pad(x * w[0] + b[0], margins),
        lambda x, w, b: F.interpolate(x * w[0] + b[0], scale_factor=2.0, mode=mode),
    )
    for _ in range(pick.randint(1, 3)):
        groups = pick.choice((1, 1, channels, channels, 4)) if channels % 4 == 0 else 1
        outputs = channels if groups == channels else pick.choice((8, 24, 32, 72))
        taps, stride = pick.choice((1, 3, 3, 5)[: 5 - dims // 3 * 2]), pick.choice((1, 1, 2)) if not layers else 1
        weight = torch.randn(outputs, channels // groups, *[taps] * dims) / (channels // groups * taps**dims) ** 0.5
        args += [x.to(dtype).requires_grad_() for x in (weight, torch.randn(outputs), torch.randn(outputs))]
        layers.append(((stride, taps // 2, 1, groups), pick.choice(between)))
        channels = outputs

    def function(x, *weights):
        for n, (settings, after) in enumerate(layers):
            x = after(convolve(x, weights[3 * n], None, *settings), *weights[3 * n + 1 : 3 * n + 3])
        return x

    return function, args


def attention(pick, dtype, gradient):
    batch, heads, share = pick.choice((1, 2)), pick.choice((1, 2, 3)), pick.choice((1, 1, 2, 4))
    queries, keys = pick.choice((1, 1, 1, 1, *SIZES[:-3])), pick.choice((*SIZES, 1100))
    width, kind = (
        pick.choice((8, 16, 24, 32, 40, 64, 64, 80, 128, 256)),
        pick.choice(("none", "causal", "bool", "bias")),
    )
    shapes = (batch, heads * share, queries, width), *[(batch, heads, keys, width)] * 2
    args = [tensor(pick, dtype, *(shape[n] for n in (0, 2, 1, 3))).transpose(1, 2) for shape in shapes]
    args = [(x if x.stride(-1) == 1 else x.contiguous()).requires_grad_(gradient) for x in args]
    mask = tensor(pick, dtype, *(pick.choice((1, size)) for size in shapes[0][:3]), keys)
    if kind == "bool":  # whole tiles and whole rows are hidden too
        mask = (mask > pick.choice((-1, 1))) & (torch.arange(keys) >= pick.choice((0, 0, keys // 2)))
    settings = {"is_causal": kind == "causal", "enable_gqa": share > 1, "scale": pick.choice((None, None, 0.3, -0.1))}
    args += [mask] * (kind in ("bool", "bias"))
    return lambda *args: F.scaled_dot_product_attention(*args, **settings), args


def experts(pick, dtype, gradient):
    count, (hidden, inner) = pick.choice((1, 3, 8, 32)), pick.choices((32, 64, 96, 160, 256, 352), k=2)
    top = pick.randint(1, min(count, 4))
    return castiron.mxfp4_experts, (
        *tokens(pick.choice(SIZES), count, top, hidden, dtype),
        *layer(count, hidden, inner, dtype),
    )


def results(function, args):
    outputs, wrt = tree_leaves(function(*args)), [x for x in args if x.requires_grad]
    weights = [(torch.arange(y.numel(), device=y.device) % 5 - 2).view(y.shape).to(y.dtype) for y in outputs]
    return [y.detach().double() for y in (*outputs, *(torch.autograd.grad(outputs, wrt, weights) if wrt else ()))]


def _random_plan(pick):
    """Each kind of plan is as likely as the others, however many tilings it has."""

    def choose(site):
        kinds, own = {}, random.Random(f"{salt} {site.name}")
        for plan in plans_for(site):
            kinds.setdefault((plan.kind, plan.split_k > 1, plan.tiling and plan.tiling.persistent), []).append(plan)
        return own.choice(own.choice(list(kinds.values())))

    salt = pick.random()
    return choose


def check(seed, machine, builds=None):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    torch.compiler.reset()
    build, dtype = (
        pick.choice(builds or (product, product, convolution, attention, attention, experts)),
        pick.choice(FLOATS),
    )
    function, args = build(pick, dtype, gradient=pick.random() < 0.25)
    wide = torch.float32 if build is experts else torch.float64
    precise = [x.detach().to(wide).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args]
    truths, eager = results(function, precise), results(function, args)
    emulated = machine.startswith("sm_")
    compiled = scheduling.Compiled(
        function, "interpreted-gpu" if emulated else machine, pick.random() < 0.25, libraries=False
    )
    with contextlib.ExitStack() as stack:
        if emulated:
            stack.enter_context(shared_emulator().in_use())
            target = named_target(machine, pick.choice((2, 16, 132)))
            stack.enter_context(mock.patch.object(scheduling, "named_target", lambda *_, **__: target))
        if machine != "cpu" and pick.random() < 0.7:
            stack.enter_context(mock.patch.object(select, "default_plan", _random_plan(pick)))
        moved = [x.detach().cuda().requires_grad_(x.requires_grad) for x in args] if machine == "cuda" else args
        found = [y.cpu() for y in results(compiled.run, moved)]
    for number, (got, theirs, truth) in enumerate(zip(found, eager, truths, strict=True)):
        if theirs.isfinite().all() and truth.isfinite().all():
            allowed = 3 * (theirs - truth).abs().max() + 2 * max(torch.finfo(dtype).eps, 5e-6) * (truth.abs().max() + 1)
            error, shapes = (got - truth).abs().max(), [(*x.shape, x.stride()) for x in args]
            assert error <= allowed, (
                f"{build.__name__} of {dtype} {shapes}: result {number} is {error:.3g} off, not {allowed:.3g}"
            )


if __name__ == "__main__":
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        try:
            check(seed, sys.argv[1], [globals()[name] for name in sys.argv[4:]])
        except Exception:
            print(f"seed {seed}: {traceback.format_exc(-2)}", flush=True)
        if seed % 20 == 19:
            print(f"up to seed {seed}", flush=True)
