import copy
import gc

import pytest
import torch
from torch import nn

from castiron.jit.frozen import Frozen


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.fixture
def prepared(monkeypatch):
    """The shapes of what is prepared, each time that it is."""
    made, make = [], Frozen._make

    def watched(*args):
        tensors = make(*args)
        made.append([tuple(tensor.shape) for tensor in tensors])
        return tensors

    monkeypatch.setattr(Frozen, "_make", watched)
    return made


def frozen(fn):
    return torch.compile(fn, backend="castiron", options={"freeze": True, "strict": True}, fullgraph=True)


def network(channels=8):
    model = nn.Sequential(nn.Conv2d(channels, channels + 8, 3, padding=1), nn.BatchNorm2d(channels + 8), nn.ReLU())
    for tensor in (model[1].running_mean, model[1].running_var, *model[1].parameters()):
        tensor.uniform_(0.5, 2)
    return model.eval()


def test_each_set_of_weights_is_prepared_once_and_again_after_a_change(device, prepared):
    first, second, x = network().to(device), network().to(device), torch.randn(2, 8, 9, 9, device=device)
    fast = frozen(lambda model, x: model(x))
    for model in (first, second, first, second):
        torch.testing.assert_close(fast(model, x), model(x), rtol=1e-4, atol=1e-4)
    assert len(prepared) == 2
    first.load_state_dict(network().state_dict())
    second[1].running_var.data = second[1].running_var * 3
    for model in (first, second):
        torch.testing.assert_close(fast(model, x), model(x), rtol=1e-4, atol=1e-4)
    assert len(prepared) == 4


def step(optimizer):
    def write(model, x):
        with torch.enable_grad():
            model(x).square().sum().backward()
        optimizer(model.parameters(), lr=0.1, fused=True).step()

    return write


def update_statistics(model, x):
    model.train()(x + 3)
    model.eval()


UNCOUNTED = {
    "fused Adam": step(torch.optim.Adam),
    "fused SGD": step(torch.optim.SGD),
    "one element of data": lambda model, x: model[0].weight.data[3, 5, 1, 1].add_(2),
    "running statistics": update_statistics,
}


@pytest.mark.parametrize("write", UNCOUNTED.values(), ids=UNCOUNTED)
def test_writes_that_pytorch_does_not_count(device, prepared, write):
    model, inputs = network().to(device), [torch.randn(rows, 8, 9, 9, device=device) for rows in (1, 2)]
    fast = frozen(model)
    for _ in range(2):
        for x in inputs * 2:  # two graphs watch one set of weights
            torch.testing.assert_close(fast(x), model(x), rtol=1e-3, atol=1e-3)
        write(model, inputs[1])
    assert len(prepared) == 4


def test_weights_from_inference_mode():
    with torch.inference_mode():
        model, x = network(), torch.randn(2, 8, 9, 9)
        fast = frozen(model)
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
            model.load_state_dict(network().state_dict())


@pytest.mark.parametrize("share", ["numpy", "from_numpy", "share_memory"])
def test_weights_in_memory_that_others_can_write(prepared, share):
    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    if share == "from_numpy":
        model.weight.data = torch.from_numpy(model.weight.detach().numpy().copy())
    memory = model.share_memory().weight.data if share == "share_memory" else model.weight.detach().numpy()
    fast = frozen(model)
    for _ in range(2):
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
        memory += 1
    assert len(prepared) == 2


def test_what_is_prepared_goes_with_the_weights():
    model, fast = network(), frozen(lambda model, x: model(x))
    fast(model, torch.randn(2, 8, 9, 9))
    other = copy.deepcopy(model)
    fast(other, torch.randn(2, 8, 9, 9))
    runner = next(
        x for x in gc.get_objects() if type(x) is Frozen and any(id(other[0].weight) in key for key in x._prepared)
    )
    assert len(runner._prepared) == 2
    del other
    gc.collect()
    assert len(runner._prepared) == 1


def test_new_memory_at_a_weights_old_address_is_noticed():
    weight, x, memory = nn.Parameter(torch.empty(0)), torch.ones(16), bytearray(64)
    fast = frozen(lambda weight, x: weight.exp() * x)
    for value in (1, 2):  # as after `model.half().float()`, if the allocator hands the first block out again
        weight.data = torch.frombuffer(memory, dtype=torch.float32).fill_(value)
        torch.testing.assert_close(fast(weight, x), weight.exp() * x)


def test_autocast_does_not_reach_into_what_is_prepared():
    def fn(weight, x):
        with torch.autocast("cpu", enabled=False):
            return torch.linalg.pinv(weight) + x

    weight, x = nn.Parameter(torch.randn(64, 64) / 32 + torch.eye(64)), torch.randn(64, 64)
    with torch.autocast("cpu"):
        got = torch.compile(fn, backend="castiron", options={"freeze": True})(weight, x)
    torch.testing.assert_close(got, fn(weight, x))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(256, 4)), nn.Parameter(torch.randn(4, 32))
        self.register_buffer("codes", torch.randint(-8, 8, (256, 512), dtype=torch.int8))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, scale):
        self.count += 1
        return x @ (self.a @ self.b) * self.count.exp() * scale.cos(), x @ (self.codes * 0.5), self.a.sum(0)


def test_only_compact_constants_are_stored(device, prepared):
    model = Mixed().to(device)
    twin, fast = copy.deepcopy(model), frozen(model)
    x, scale = torch.randn(3, 256, device=device), torch.ones((), device=device)
    torch._dynamo.mark_static_address(scale)
    for _ in range(3):
        scale.data.add_(1)
        got = fast(x, scale)
        torch.testing.assert_close(got, twin(x, scale), rtol=1e-4, atol=1e-2)
        got[2].zero_()
    assert [sorted(shapes) for shapes in prepared] == [[(4,), (256, 32)]]


def test_a_graph_that_needs_gradients_is_not_frozen(prepared):
    model, x = network(), torch.randn(2, 8, 9, 9)
    with torch.enable_grad():
        got, want = (torch.autograd.grad(fn(x).sum(), model[0].weight) for fn in (frozen(model), model))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)
    assert not prepared


def test_winograd_agrees_at_odd_edges(prepared):
    model, x = network(64), torch.randn(2, 64, 7, 10)
    torch.testing.assert_close(frozen(model)(x), model(x), rtol=2e-5, atol=2e-5)
    assert any(shape[:2] == (4, 4) for shape in prepared[0])
