import pytest
import torch
from torch.nn.attention import flex_attention as flex

from helpers.scheduling import check

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture(autouse=True)
def backward_on_the_cpu(monkeypatch):
    """PyTorch refuses it only because Inductor has no kernel."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


@pytest.mark.parametrize("grad", [False, True])
def test_score_and_mask_functions(machine, grad):
    device = "cuda" if machine == "cuda" else "cpu"
    documents = torch.arange(150, device=device) // 60
    slopes, table = torch.rand(4, device=device), torch.randn(9, device=device)

    def seen(b, h, q, k):
        return (documents[q] == documents[k]) & (k < q)

    def modified(score, b, h, q, k):
        return torch.tanh(score / 3) * 3 + slopes[h] * (k - q) + table[(q - k).clamp(-4, 4)]

    mask = flex.create_block_mask(seen, None, None, 150, 150, device=device)

    def fn(q, k, v):
        out, aux = flex.flex_attention(q, k, v, modified, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
        return out + aux.lse.clamp(min=-9)[..., None], aux.lse

    args = tuple(torch.randn(1, heads, 150, 16, requires_grad=grad) for heads in (4, 2, 2))
    check(fn, args, machine=machine, strict=True, tolerance=1e-3)


def test_a_look_up_out_of_range_is_an_error():
    table, x = torch.randn(50), torch.randn(1, 2, 64, 16)
    fast = torch.compile(lambda x: flex.flex_attention(x, x, x, lambda s, b, h, q, k: s + table[k]), backend="castiron")
    with pytest.raises(IndexError):
        fast(x)
