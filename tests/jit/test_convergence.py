"""Training a small Llama under autocast on a GPU, where all of its attention, head and epilogues are castiron's."""

import copy

import pytest
import torch
import transformers

pytestmark = pytest.mark.gpu


def llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=32000, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).cuda()
    model.loss_type = "ForCausalLM"
    return model


def batch():
    """Each row counts up in steps of its own, so there is something to learn, and is padded at its end."""
    starts, steps, ends = (torch.randint(*bounds, (16, 1), device="cuda") for bounds in ((500,), (1, 4), (100, 512)))
    places = torch.arange(512, device="cuda")
    ids, mask = (starts + steps * places) % 500, places < ends
    return ids, mask, ids.where(mask, -100)


def loss(model, ids, mask, labels, autocast=True):
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        return model(ids, attention_mask=mask, labels=labels, use_cache=False).loss


def test_gradients_and_200_steps_follow_eager():
    model, batches = llama(), [batch() for _ in range(200)]
    compiled = torch.compile(loss, backend="castiron", mode="reduce-overhead", fullgraph=True)

    def gradients(step, *more):
        return torch.cat(
            [x.flatten() for x in torch.autograd.grad(step(model, *batches[0], *more), model.parameters())]
        )

    exact = gradients(loss, False)
    assert (gradients(compiled) - exact).norm() < 1.05 * (gradients(loss) - exact).norm()

    def losses(step):
        own = copy.deepcopy(model)
        optimiser, found = torch.optim.AdamW(own.parameters(), 3e-4), []
        for each in batches:
            (value := step(own, *each)).backward()
            found.append(value.item())
            optimiser.step()
            optimiser.zero_grad()
        return torch.tensor(found)

    found, expected = losses(compiled), losses(loss)
    assert expected[-1] < expected[0] / 4
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.02)
