"""Pretrained models from Hugging Face, against eager."""

import pytest
import torch
import torch.nn.functional as F

from castiron.ir.program import Invoke
from castiron.jit.compile import compile_captured
from castiron.options import Options

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.models

TEXT = """A compiler reads a program and writes another that means the same. It may change the order of the work, and
where each value is kept, but never the answer. Most of the time that a model takes goes into moving numbers between
memory and the processor, so the best thing to do with a number is to use it while it is still close at hand."""


class Watched:
    """A model under castiron, with the programs that it was compiled to."""

    def __init__(self, fn, **options):
        self.programs, self.options = [], Options(**options)
        self.run = torch.compile(fn, backend=self._backend, fullgraph=True)

    def _backend(self, gm, inputs):
        return compile_captured(
            gm, inputs, self.options, lambda _, __, code, run: self.programs.append(code.program) or run
        )

    def other_fallbacks(self):
        hosts = [step.operator for program in self.programs for step in program.steps if isinstance(step, Invoke)]
        # Dropout is PyTorch's own where `eager_random` asks for that.
        return {host.name for host in hosts if host.kind == "fallback" and "native_dropout." not in host.name}


def distance(got, want):
    return float((got.detach().double() - want.detach().double()).norm() / want.detach().double().norm())


@torch.no_grad()
def test_minilm_with_changing_sizes():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    fast, words = Watched(model.eval()), TEXT.split()
    for sentences, length in [(2, 9), (3, 14), (5, 6), (8, 40), (2, 61), (17, 3)]:
        batch = [" ".join(words[n : n + length - n % 3]) for n in range(sentences)]
        tokens = tokenizer(batch, padding=True, return_tensors="pt")
        assert distance(fast.run(**tokens).last_hidden_state, model(**tokens).last_hidden_state) < 1e-4
    assert len(fast.programs) == 2  # one for the first sizes, and one for any
    assert not fast.other_fallbacks()


@torch.no_grad()
def test_resnet_50():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    fast, image = Watched(model), torch.randn(1, 3, 224, 224)
    assert distance(fast.run(image).logits, model(image).logits) < 1e-4
    assert not fast.other_fallbacks()


def test_twenty_training_steps_of_distilgpt2():
    """At each step both see the same weights: training magnifies any rounding, so two runs of it drift apart."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).train()
    model.loss_type = "ForCausalLM"  # unset, the model logs a warning, which breaks the graph
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[0]
    fast, weights = Watched(model, eager_random=True), list(model.parameters())
    for step in range(20):
        batch = ids[step : step + 32].view(2, 16).clone()
        torch.manual_seed(step)
        loss = fast.run(batch, labels=batch).loss
        torch.manual_seed(step)
        # In float32, eager's own sum over the vocabulary puts its gradients about 1e-4 from the true ones.
        wanted_loss = F.cross_entropy(model(batch).logits[:, :-1].flatten(0, 1).double(), batch[:, 1:].flatten())
        got, want = (torch.autograd.grad(value, weights) for value in (loss, wanted_loss))
        assert distance(loss, wanted_loss) < 1e-4
        with torch.no_grad():
            torch._foreach_add_(weights, got, alpha=-1e-3)
            size = torch.stack(torch._foreach_norm(want)).norm()
            torch._foreach_sub_(want, got)
            assert torch.stack(torch._foreach_norm(want)).norm() < 1e-4 * size
    assert len(fast.programs) == 2 and not fast.other_fallbacks()
