"""Six more families of transformers, for a training step like the zoo's.

python benchmarks/survey.py --import families families_train
"""

import torch
from workloads import hugging_face, pick, workload
from zoo import classify, images, language_loss, sizes, tokens, train


def decoder(device, family, **settings):
    shape = pick(device, sizes(256, 512, 4, 2, 2, 32000), sizes(2048, 5632, 16, 4, 4, 32000))
    return hugging_face(device, f"{family}ForCausalLM", f"{family}Config", **shape | settings)


@workload("families_train")
def t5_train(device):
    """An encoder-decoder, with a learned bias and padding."""
    layers = pick(device, 1, 4)
    model = hugging_face(device, "T5ForConditionalGeneration", "T5Config", num_layers=layers, decoder_start_token_id=0)
    ids, labels = tokens(device, (2, 128), (32, 512)), tokens(device, (2, 32), (32, 128))
    mask = torch.arange(ids.shape[1], device=device) < torch.randint(64, ids.shape[1], (len(ids), 1), device=device)

    def loss(model, ids, mask, labels):
        return model(ids, attention_mask=mask, decoder_input_ids=labels, labels=labels, use_cache=False).loss

    return train(device, model, loss, ids, mask, labels)


@workload("families_train")
def mistral_train(device):
    """A sliding window."""
    model = decoder(device, "Mistral", sliding_window=pick(device, 64, 1024))
    return train(device, model, language_loss, tokens(device, (2, 128), (2, 4096)))


@workload("families_train")
def gemma2_train(device):
    """Attention written by hand, with a soft cap."""
    model = decoder(device, "Gemma2", head_dim=pick(device, 64, 128), attn_implementation="eager")
    return train(device, model, language_loss, tokens(device, (2, 128), (4, 1024)))


@workload("families_train")
def lora_train(device):
    """Adapters on every linear layer of a frozen Qwen2."""
    import peft

    settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(decoder(device, "Qwen2").to(pick(device, torch.float32, torch.bfloat16)), settings)
    return train(device, model.get_base_model(), language_loss, tokens(device, (2, 128), (4, 1024)))


@workload("families_train")
def mixtral_train(device):
    """A few large experts."""
    model = decoder(device, "Mixtral", num_hidden_layers=2).to(pick(device, torch.float32, torch.bfloat16))
    return train(device, model, language_loss, tokens(device, (2, 128), (4, 1024)))


@workload("families_train")
def swin_train(device):
    """Small shifted windows, with a learned bias."""
    model = hugging_face(device, "SwinForImageClassification", "SwinConfig", depths=[2, 2, 2, 2])
    return classify(device, model, images(device, 2, 64))
