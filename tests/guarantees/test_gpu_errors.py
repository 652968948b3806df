"""A bad index on a GPU is an exception at the next call or read-back, and harms neither memory nor the context."""

import pytest
import torch

pytestmark = pytest.mark.gpu


def on_gpu(*values):
    return torch.tensor(values, device="cuda")


def test_the_next_call_raises_and_the_one_after_works():
    def fill(rows, at):
        rows[at] = 1.0

    compiled, memory = torch.compile(fill, backend="castiron"), torch.zeros(12, 300, device="cuda")
    compiled(memory[4:8], on_gpu(1, 4, -5))
    torch.cuda.synchronize()
    assert not memory[:4].any() and not memory[8:].any()
    with pytest.raises(IndexError, match=r"(?s)test_gpu_errors.py:\d+: rows\[at\].*earlier call"):
        compiled(memory[4:8], on_gpu(0, 2, 3))
    compiled(memory[4:8], on_gpu(0, 2, 3))
    assert memory[4:8].all()


def test_a_read_back_raises_in_the_same_call():
    compiled = torch.compile(lambda x, at: x[at].nonzero(), backend="castiron", fullgraph=True)
    with pytest.raises(IndexError, match="test_gpu_errors.py"):
        compiled(on_gpu(0, 5), on_gpu(1, 2))
    assert compiled(on_gpu(0, 5), on_gpu(0, 1)).tolist() == [[1]]
