import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from castiron.ir.attention import Attention
from castiron.ir.kernel import AmxDot, statements
from castiron.targets.cpu.features import host_target, named_target
from helpers import scheduling
from helpers.scheduling import check


def heads(batch=2, count=4, shared=4, queries=37, keys=53, depth=24, dtype=torch.float32, grad=False):
    """Queries lie as a projection leaves them, with the heads inside the positions."""
    q = torch.randn(batch, queries, count, depth, dtype=dtype).transpose(1, 2)
    k, v = (torch.randn(batch, shared, keys, depth, dtype=dtype) for _ in range(2))
    return tuple(x.requires_grad_(grad) for x in (q, k, v))


def attend(**settings):
    def fn(q, k, v, mask=None):
        out = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1], **settings)
        return out.transpose(1, 2).flatten(2) * 2

    return fn


def band(queries, keys):
    """Rows see a moving stretch of keys with holes in it, and one row sees none."""
    distance = torch.arange(keys) - torch.arange(queries)[:, None] * (keys // queries)
    mask = (distance.abs() < 40) & (torch.rand(queries, keys) < 0.8)
    mask[queries // 2] = queries == 1
    return mask


CASES = {
    "plain": lambda **more: (attend(), heads(**more)),
    "causal": lambda **more: (attend(is_causal=True, scale=0.3), heads(1, 2, 2, 150, 150, 16, **more)),
    "grouped and causal": lambda **more: (attend(is_causal=True), heads(shared=2, **more)),
    "banded": lambda **more: (attend(), (*heads(1, 2, 1, 140, 290, 16, **more), band(140, 290))),
    "biased": lambda **more: (
        attend(),
        (*heads(**more), torch.randn(4, 1, 53)[None].to(more.get("dtype", torch.float32))),
    ),
    "decoding": lambda **more: (attend(), (*heads(1, 6, 2, 1, 700, 40, **more), torch.arange(700)[None] < 333)),
}


@pytest.mark.parametrize("name", CASES)
def test_forward(machine, name):
    fn, args = CASES[name]()
    check(fn, args, machine=machine, strict=True, libraries=False)


@pytest.mark.parametrize(
    ("machine", "name"), [("interpreted-cpu", "grouped and causal"), *(("cpu", x) for x in CASES if x != "decoding")]
)
def test_bfloat16_with_amx(machine, name, monkeypatch):
    if machine != "cpu":
        monkeypatch.setattr(scheduling, "target_for", lambda _: named_target("x86-64-v4+bf16+amx"))
    elif "amx" not in host_target().features:
        pytest.skip("needs a CPU with AMX")
    fn, args = CASES[name](dtype=torch.bfloat16)
    kernel = check(fn, args, machine=machine, tolerance=3e-2).launches[-1].variants[0].kernel
    assert any(isinstance(statement, AmxDot) for statement in statements(kernel.body))


def test_bfloat16_that_was_widened_keeps_float32_weights(monkeypatch):
    monkeypatch.setattr(scheduling, "target_for", lambda _: named_target("x86-64-v4+bf16+amx"))
    args = heads(1, 2, 2, 20, 12, 16, dtype=torch.bfloat16)
    check(lambda *args: attend()(*(x.float() for x in args)), args, machine="interpreted-cpu", tolerance=1e-5)


@pytest.mark.parametrize("name", ["grouped and causal", "banded"])
def test_gradients(machine, name):
    fn, args = CASES[name](grad=True)
    check(fn, args, machine=machine, strict=True, libraries=False, tolerance=1e-3)


def by_hand(q, k, v, hidden):
    scores = (q @ k.transpose(-1, -2) / 4).masked_fill(hidden, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def stores_scores(compiled):
    return any(buffer.shape[-2:] == (37, 53) and len(buffer.shape) > 2 for buffer in compiled.programs[0].buffers)


def test_attention_written_by_hand_is_one_kernel_and_keeps_its_nans(machine):
    dtype, tolerance = (torch.float32, 1e-4) if machine == "cpu" else (torch.float16, 1e-2)
    compiled = check(by_hand, (*heads(dtype=dtype), ~band(37, 53)), machine=machine, tolerance=tolerance)
    assert len(compiled.launches) == 1


@pytest.mark.parametrize("rounded", [True, False])
def test_pytorchs_own_float32_form_gets_the_tensor_cores_back(machine, rounded):
    def fn(q, k, v, mask, weight):
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(*((q, k, v) if rounded else (x.float() for x in (q, k, v))), mask)
        return out.transpose(1, 2).flatten(2) @ weight.to(out.dtype)

    if machine == "cpu":
        pytest.skip("a CPU computes float16 in float32 either way")
    args = *heads(dtype=torch.float16), band(37, 53), torch.randn(96, 64).half() / 8
    compiled = check(fn, args, machine=machine, tolerance=1e-2 if rounded else 1e-4)
    assert stores_scores(compiled) != rounded
    assert len(compiled.launches) == 2 or not rounded  # and the heads aren't copied for the last product


def test_decoding_takes_two_launches_with_its_rotation(machine):
    def fn(q, k, v, cos):
        return attend()(q * cos + q.flip(-1), k, v)

    if machine == "cpu":
        pytest.skip("this is about a GPU's launches")
    args = *heads(1, 4, 2, 1, 700, 32, torch.float16), torch.randn(32).half()
    assert len(check(fn, args, machine=machine, tolerance=1e-2).launches) == 2


NOT_ATTENTION = {
    "over the queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "changed weights": lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v,
    "over all heads": lambda q, k, v: (q @ k.mT).flatten(2).softmax(-1).unflatten(2, (37, 53)) @ v,
    "weights returned": lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights),
}


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_what_only_looks_like_attention_is_left_alone(name):
    assert stores_scores(check(NOT_ATTENTION[name], heads(), machine="cpu"))


def test_padded_scores_read_no_keys_before_the_first():
    def fn(q, k, v):
        return F.pad((q @ k.mT)[..., :8], (45, 0)).softmax(-1) @ v

    assert stores_scores(check(fn, heads(), machine="cpu"))


def test_attention_written_by_hand_is_zero_where_data_leaves_no_keys():
    def fn(q, k, kept):
        return (q @ k[kept].T).softmax(-1) @ k[kept]

    q, k = torch.randn(2, 64, 32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(fn, *((q, k, torch.arange(64) < count) for count in (0, 9)), machine="cpu")


@pytest.mark.parametrize("results", [(0, 1), (1,)])
@pytest.mark.parametrize(
    ("queries", "keys", "width", "launches"), [(70, 90, 24, 1), (3, 90, 24, 1), (70, 90, 1, 1), (1, 4000, 24, None)]
)
def test_one_kernel_gives_the_values_and_the_logsumexp(machine, results, queries, keys, width, launches):
    def fn(q, k, v):
        out, aux = flex_attention(q, k, v, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return [(out * 2, aux.lse + 1)[n] for n in results]

    q, k, v = heads(1, 2, 1, queries, keys, 16)
    compiled = check(fn, (q, k, torch.randn(1, 1, keys, width)), machine=machine, strict=True, libraries=False)
    jobs = [request.job for launch in compiled.launches for request in launch.requests]
    assert sum(any(isinstance(member.node, Attention) for member in job.members) for job in jobs) == 1
    assert launches in (None, len(jobs))
