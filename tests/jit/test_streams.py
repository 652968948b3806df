"""A graph that uses streams is left to PyTorch, which then runs each line on its own stream."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import castiron


@pytest.mark.parametrize("use", ["wait", "switch", "switch in a body"])
def test_a_graph_with_streams_is_left_to_pytorch(use, device):
    stream = torch.Stream(device)

    def on_the_side(x):
        if device == "cuda":
            stream.wait_stream(torch.cuda.current_stream())
        with stream:
            y = x.cos()
        stream.synchronize()
        return y

    def fn(x):
        y = x.sin()
        if use == "wait":
            stream.synchronize()
        elif use == "switch":
            y = on_the_side(y)
        else:
            y = checkpoint(on_the_side, y, use_reentrant=False)
        return y + x

    x = torch.randn(64, device=device, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="streams"):
        result = torch.compile(fn, backend="castiron")(x)
    expected = x.sin() + x if use == "wait" else x.sin().cos() + x
    assert_close((result, *torch.autograd.grad(result.sum(), x)), (expected, *torch.autograd.grad(expected.sum(), x)))
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"{castiron.FallbackError.__name__}.*streams"):
        torch.compile(fn, backend="castiron", options={"strict": True})(x)


SEEN = []


@torch.library.custom_op("streams_test::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    SEEN.append(torch.cuda.current_stream())
    return x.clone()


note.register_fake(torch.empty_like)


@pytest.mark.gpu
def test_each_line_runs_on_its_stream():
    side, main, done = torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Event()

    def fn(x):
        y = note(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = note(y) + 1
            done.record()
        done.wait()
        return note(y)

    with pytest.warns(RuntimeWarning, match="streams"):
        assert torch.compile(fn, backend="castiron")(torch.ones(2, device="cuda")).tolist() == [2, 2]
    assert [main, side, main] == SEEN and torch.cuda.current_stream() == main
