"""PyTorch's own layers that call one large operator for inference."""

import pytest
import torch
from torch import nn

PADDING = torch.arange(7) >= torch.tensor([[7], [4]])
CAUSAL = torch.ones(7, 7, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("settings", "masks", "dynamic"),
    [
        ({"activation": "gelu", "norm_first": True}, {"src_key_padding_mask": PADDING}, False),
        ({}, {"src_mask": CAUSAL, "src_key_padding_mask": PADDING}, False),
        ({}, {}, True),
    ],
)
@torch.no_grad()
def test_an_encoder_layer_needs_no_fallback(settings, masks, dynamic):
    if dynamic and torch.__version__ < "2.13":
        pytest.skip("Dynamo can't trace this layer with symbolic sizes")
    layer, x = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, **settings).eval(), torch.randn(2, 7, 16)
    for weight in layer.parameters():
        weight.normal_(std=0.3)
    fast = torch.compile(layer, backend="castiron", dynamic=dynamic, fullgraph=True, options={"strict": True})
    torch.testing.assert_close(fast(x, **masks), layer(x, **masks))


@torch.no_grad()
def test_multi_head_attention_needs_no_fallback():
    layer, x = nn.MultiheadAttention(16, 4, batch_first=True).eval(), torch.randn(2, 7, 16)

    def fn(x):
        weights = layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias
        return (
            layer(x, x, x, PADDING),
            layer(x, x, x, attn_mask=CAUSAL, average_attn_weights=False),
            torch._native_multi_head_attention(x, x, x, 16, 4, *weights, PADDING, True, True, 1),
            torch._native_multi_head_attention(x, x, x, 16, 4, *weights, need_weights=False)[0],
        )

    fast = torch.compile(fn, backend="castiron", fullgraph=True, options={"strict": True})
    torch.testing.assert_close(fast(x), fn(x))
