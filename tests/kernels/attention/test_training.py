"""Attention in 16 bits on a GPU, forward and backward, against the same in float64."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from castiron.ir.attention import Scored
from castiron.ir.attention_gradient import AttentionGradient
from castiron.ir.index import estimate
from castiron.ir.kernel import Dot, For, statements
from castiron.ir.program import Invoke
from helpers.scheduling import Compiled

QUERIES = 150  # no other size is this, so a square tensor shows


@pytest.fixture(params=["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


def operands(heads=2, shared=2, queries=QUERIES, keys=QUERIES, width=16, value_width=16, batch=2):
    shapes = (queries, heads, width), (keys, shared, width), (keys, shared, value_width)
    return [torch.randn(batch, *shape).half().transpose(1, 2).requires_grad_() for shape in shapes]


def results(fn, args, device, dtype=None):
    args = [
        x.detach().to(device, dtype if x.is_floating_point() else None).requires_grad_(x.requires_grad) for x in args
    ]
    out = fn(*args)
    slope = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).half().to(out)
    return [out, *torch.autograd.grad(out, [x for x in args if x.requires_grad], slope)]


def check(fn, *calls, gpu, exact=None, **settings):
    compiled, device = Compiled(fn, gpu, strict=True, **settings), "cuda" if gpu == "cuda" else "cpu"
    for args in calls:
        expected = results(exact or fn, args, device, torch.float64)
        for found, wanted in zip(results(compiled.run, args, device), expected, strict=True):
            torch.testing.assert_close(found.double(), wanted, rtol=0, atol=4e-3 * wanted.abs().max().item())
    return compiled


def scored(compiled):
    launches = (launch for launch in compiled.launches if not launch.variants[0].kernel.name.endswith("_zeros"))
    jobs = (request.job for launch in launches for request in launch.requests)
    return [found for job in jobs if (found := [x.node for x in job.members if isinstance(x.node, Scored)])]


def library_calls(compiled):
    steps = (step for program in compiled.programs for step in program.steps)
    return [step for step in steps if isinstance(step, Invoke) and "attention" in step.operator.name]


def squares(compiled, side=QUERIES):
    shapes = (tuple(map(estimate, buffer.shape)) for program in compiled.programs for buffer in program.buffers)
    return {shape for shape in shapes if shape.count(side) > 1}


def places(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)


def documents(ids):
    return (ids.diff(prepend=ids[:, :1] - 1) != 1).cumsum(-1)


def packed(i, j, ids):
    return (documents(ids)[:, i] == documents(ids)[:, None, j])[:, None] & (j <= i)


def attend(mask_of, repeats=1, **settings):
    def fn(q, k, v, *data):
        k, v = (x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in (k, v))
        mask = mask_of(*places(q, k), *data)
        return F.scaled_dot_product_attention(q, k, v, mask, **settings).transpose(1, 2).flatten(2)

    return fn


PROVED = {
    "all": lambda i, j: (i >= 0) & (j >= 0),
    "causal": lambda i, j: j <= i,
    "one document": lambda i, j: packed(i, j, j[None]),
    "a window wider than the text": lambda i, j: (j <= i) & (j > i - 4096),
    "finfo.min": lambda i, j: torch.full((len(i), len(j)), -3.3e38, device=i.device).triu(1),
}


@pytest.mark.parametrize("name", PROVED)
def test_a_mask_that_is_only_causal_or_hides_nothing_is_left_out(gpu, name):
    def exact(q, k, v):
        return attend(lambda i, j: None, 2, is_causal=name != "all")(q, k, v)

    args = [
        x.detach().bfloat16().requires_grad_() if name == "finfo.min" else x
        for x in operands(4, 2, width=80, value_width=80)
    ]
    fn = attend(lambda i, j: (m := PROVED[name](i, j)).to(args[0].dtype if m.is_floating_point() else None), 2)
    compiled = Compiled(fn, gpu)
    device = "cuda" if gpu == "cuda" else "cpu"
    for found, wanted in zip(results(compiled.run, args, device), results(exact, args, device), strict=True):
        torch.testing.assert_close(found, wanted, rtol=0.03, atol=0.03)
    assert not squares(compiled)
    assert not any(getattr(node, "tiles", None) for nodes in scored(compiled) for node in nodes)
    if gpu == "cuda":
        assert [view.shape[1] for view in library_calls(compiled)[0].operands] == [4, 2, 2]


def lengths():
    return torch.arange(QUERIES) < torch.tensor([[40], [QUERIES - 3]])


def restarts():
    return torch.stack([torch.arange(QUERIES) % 70, torch.arange(QUERIES)])


MASKS = {
    "window": (lambda i, j: (j <= i) & (j > i - 130), lambda: ()),
    "window on both sides": (lambda i, j: (i - j).abs() < 20, lambda: ()),
    "sinks": (lambda i, j: (j <= i) & ((j > i - 10) | (j < 3)), lambda: ()),
    "large factors": (lambda i, j: (j * 2**24 <= i * 2**24) & (j > i - 99), lambda: ()),
    "padding": (lambda i, j, real: real[:, None, None, :] & (i >= 0), lambda: (lengths(),)),
    "left padding": (lambda i, j, real: real[:, None, None, :] & (j <= i), lambda: (lengths().flip(1),)),
    "packed documents": (packed, lambda: (restarts(),)),
}


@pytest.mark.parametrize("name", MASKS)
def test_other_masks_are_never_stored(gpu, name):
    mask_of, data = MASKS[name]
    compiled = check(attend(mask_of, 2), (*operands(4, 2), *data()), gpu=gpu)
    assert not squares(compiled) and not library_calls(compiled)
    forward, *backward = scored(compiled)
    assert bool(forward[0].tiles) != name.startswith("window")
    assert {node.of for nodes in backward for node in nodes if isinstance(node, AttentionGradient)} >= {"key", "value"}


@pytest.mark.parametrize(("name", "deterministic"), [("window", False), ("left padding", False), ("padding", True)])
def test_any_length(gpu, name, deterministic):
    mask_of, data = MASKS[name]
    calls = [(*operands(queries=n, keys=n), *(x.repeat(1, 2)[:, :n].clone() for x in data())) for n in (200, 64, 7)]
    check(attend(mask_of), *calls, gpu=gpu, dynamic=True, deterministic=deterministic)


@pytest.mark.parametrize(("width", "value_width"), [(24, 40), (128, 128), (256, 256)])
def test_wide_and_uneven_heads_with_more_keys_than_queries(gpu, width, value_width):
    args = operands(2, 1, 70, QUERIES, width, value_width, batch=1)
    check(attend(lambda i, j: j <= i + 80, enable_gqa=True), args, gpu=gpu)


def test_the_backward_has_five_matmuls_where_scores_are_costly(gpu):
    def fn(q, k, v):
        return (torch.tanh(q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2)

    compiled = check(fn, operands(), gpu=gpu)
    (nodes,) = scored(compiled)[1:]
    assert sorted(node.of for node in nodes) == ["key", "query", "value"]
    kernels = (launch.variants[0].kernel for launch in compiled.launches)
    loops = [x for kernel in kernels for x in kernel.body if isinstance(x, For)]
    assert {sum(isinstance(x, Dot) for x in statements(loop.body)) for loop in loops} - {0} == {2, 5}


@pytest.mark.parametrize("shape", [(1, 2, QUERIES, QUERIES), (2, 1, 1, QUERIES)])
def test_a_bias_gets_its_gradient_without_the_scores(gpu, shape):
    def mask_of(i, j, bias, real):
        return torch.where(real[:, None, None, :], bias, -torch.inf)

    compiled = check(attend(mask_of), (*operands(), torch.randn(shape).half().requires_grad_(), lengths()), gpu=gpu)
    assert all(shape[0] == 1 for shape in squares(compiled))


def test_a_bias_with_a_gradient_where_batch_and_heads_are_one_symbol(gpu):
    args = *operands(2, 2, 70, 64), torch.randn(70, 64).half().requires_grad_()
    check(lambda *args: F.scaled_dot_product_attention(*args), args, gpu=gpu, dynamic=True)


@pytest.mark.parametrize("form", ["built in", "by hand", "checkpointed"])
def test_dropout_is_the_same_forward_and_backward(gpu, form):
    """With the identity for values, the result is the weights themselves."""

    def built_in(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25)

    fn = {
        "built in": built_in,
        "by hand": lambda q, k, v: F.dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v,
        "checkpointed": lambda *args: checkpoint(built_in, *args, use_reentrant=False),
    }[form]

    device, (q, k, _) = "cuda" if gpu == "cuda" else "cpu", operands(keys=64)
    args, compiled = (q, k, torch.eye(64).half().repeat(2, 2, 1, 1).requires_grad_()), Compiled(fn, gpu, strict=True)
    found = results(compiled.run, args, device)
    kept = found[0] != 0
    expected = results(lambda q, k, v: (q @ k.mT / 4).softmax(-1) * kept / 0.75 @ v, args, device, torch.float64)
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=4e-3 * b.abs().max().item())
    dropped = (~kept).float() - 0.25
    corners = dropped[..., 1:, 1:] * dropped[..., :-1, :-1] * dropped[..., 1:, :-1] * dropped[..., :-1, 1:]
    assert abs(dropped.mean()) < 0.01 and abs(corners.mean()) < 0.001 and not library_calls(compiled)
    assert len(scored(compiled)) > 1
    assert not torch.equal(kept, results(compiled.run, args, device)[0] != 0)


def by_hand(q, k, v, real, bias):
    i, j = places(q, k)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = torch.tanh(q @ k.mT / 4 / 5) * 5 + bias
    scores = scores.float() + torch.where(real[:, None, None, :] & (j <= i), 0, torch.finfo(torch.float32).min)
    return (scores.softmax(-1).to(v.dtype) @ v).transpose(1, 2).flatten(2)


def test_attention_written_by_hand_with_a_soft_cap_a_bias_and_rows_that_see_nothing(gpu):
    args = *operands(4, 2), lengths().flip(1), torch.randn(4, QUERIES, QUERIES).half().requires_grad_()
    compiled = check(by_hand, args, gpu=gpu)
    assert all(torch.Size(shape).numel() == 4 * QUERIES**2 for shape in squares(compiled))
    assert len(scored(compiled)) <= 3


def test_weights_that_are_used_twice_keep_their_gradient(gpu):
    def fn(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v + weights.square().sum(-1, keepdim=True)

    assert squares(check(fn, operands(), gpu=gpu))


class Tampering(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 + 0.01


@pytest.mark.parametrize("of", ["scores", "weights"])
def test_a_custom_backward_between_the_matmuls_is_followed(gpu, of):
    def fn(q, k, v):
        scores = (Tampering.apply(q @ k.mT) if of == "scores" else q @ k.mT) / 4
        weights = scores.masked_fill(torch.gt(*places(q, k)[::-1]), -torch.inf).softmax(-1)
        return (Tampering.apply(weights) if of == "weights" else weights) @ v

    check(fn, operands(), gpu=gpu)


SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 50}
# All are smooth. With a ReLU, the error is mostly that of the few units that rounding happens to flip.
MODELS = {
    "Llama": lambda: transformers.LlamaConfig(**SMALL, num_key_value_heads=2),
    "Mistral": lambda: transformers.MistralConfig(**SMALL, num_key_value_heads=2, sliding_window=40),
    "Gemma2": lambda: transformers.Gemma2Config(
        **SMALL, num_key_value_heads=2, head_dim=16, attn_implementation="eager"
    ),
    "Bert": lambda: transformers.BertConfig(**SMALL),
    "T5Encoder": lambda: transformers.T5Config(
        d_model=64, d_kv=16, d_ff=32, num_heads=4, num_layers=2, vocab_size=50, feed_forward_proj="gated-gelu"
    ),
}


@pytest.mark.parametrize(("name", "dynamic"), [*((name, False) for name in MODELS), ("Llama", True), ("Bert", True)])
def test_transformers_stores_no_scores(gpu, name, dynamic):
    device = "cuda" if gpu == "cuda" else "cpu"
    model = getattr(transformers, f"{name}Model")(MODELS[name]()).to(device).eval()
    ids, slope = torch.randint(50, (2, QUERIES), device=device), torch.randn(2, QUERIES, 64, device=device)
    settings = {"use_cache": False} | ({} if name == "Llama" else {"attention_mask": lengths().to(device)})

    for x in (ids, slope, *filter(torch.is_tensor, settings.values())) if dynamic else ():
        torch._dynamo.maybe_mark_dynamic(x, [0, 1])

    def loss(ids, autocast=True):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return (model(ids, **settings).last_hidden_state * slope).sum()

    def gradients(value):
        found = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
        return torch.cat([x.flatten() for x in found])

    compiled, exact = Compiled(loss, gpu, None), gradients(loss(ids, False))
    assert (gradients(compiled.run(ids)) - exact).norm() < 1.2 * (gradients(loss(ids)) - exact).norm()
    assert all(torch.Size(shape).numel() <= 4 * QUERIES**2 * (name == "T5Encoder") for shape in squares(compiled))
    assert name != "Llama" or not any(node.tiles for nodes in scored(compiled) for node in nodes)
