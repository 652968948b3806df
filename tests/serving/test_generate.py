"""Hugging Face's `generate`, with a static cache."""

import functools

import pytest
import torch
from torch._dynamo.utils import counters

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older versions have no `cache`


def small(family, device, layers=2):
    if family == "gpt2":
        config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=layers, n_head=2, initializer_range=0.3)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=layers, initializer_range=0.3, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def generate(model, prompts, **settings):
    settings = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "pad_token_id": 0} | settings
    return [model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist() for ids in prompts]


def with_the_recipe(model, prompts):
    """As in docs/guide/serving.md. Gives the tokens and the number of graphs."""
    step, forward = (
        torch.compile(model.forward, backend="castiron", mode="reduce-overhead", fullgraph=True),
        model.forward,
    )
    cache, tokens = transformers.StaticCache(model.config, max_cache_len=64), []

    def forward_or_step(input_ids, **inputs):
        return (step if input_ids.shape[1] == 1 and cache.is_initialized else forward)(input_ids, **inputs)

    model.forward = functools.wraps(forward)(forward_or_step)
    counters.clear()
    for ids in prompts:
        cache.reset()
        tokens += generate(model, [ids], past_key_values=cache, disable_compile=True)
    return tokens, counters["stats"]["unique_graphs"]


@pytest.mark.models
def test_the_recipe_on_pretrained_gpt2():
    name = "openai-community/gpt2"
    model, tokenizer = (
        kind.from_pretrained(name) for kind in (transformers.GPT2LMHeadModel, transformers.AutoTokenizer)
    )
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in ("A cast iron pan is", "Hello", "Why not")]
    wanted = generate(model, prompts)
    assert with_the_recipe(model, prompts) == (wanted, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_recipe_needs_one_graph(family):
    model, prompts = small(family, "cuda"), [torch.randint(1, 256, (1, n), device="cuda") for n in (5, 9, 1)]
    wanted = generate(model, prompts)
    assert with_the_recipe(model, prompts) == (wanted, 1)


@pytest.mark.gpu
def test_compile_config():
    model, prompts = small("llama", "cuda"), [torch.randint(1, 256, (1, n), device="cuda") for n in (9, 5)]
    config = transformers.CompileConfig(backend="castiron", fullgraph=True)
    wanted = generate(model, prompts)
    assert generate(model, prompts, cache_implementation="static", compile_config=config) == wanted


def test_compiling_the_whole_forward_needs_no_more_graphs_than_aot_eager():
    model, prompts = small("llama", "cpu", layers=1), [torch.randint(1, 256, (1, n)) for n in (5, 9)]
    wanted, forward, graphs = generate(model, prompts), model.forward, {}
    for backend in ("aot_eager", "castiron"):
        torch.compiler.reset()
        counters.clear()
        model.forward, cache = torch.compile(forward, backend=backend), transformers.StaticCache(model.config, 32)
        for ids, tokens in zip(prompts, wanted, strict=True):
            cache.reset()
            assert generate(model, [ids], past_key_values=cache, disable_compile=True) == [tokens]
        graphs[backend] = counters["stats"]["unique_graphs"]
    assert 0 < graphs["castiron"] <= graphs["aot_eager"]
