"""torch.export traces a dynamic size as at least 2. For 1, an export gives eager's result or refuses the call."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from castiron.exporting.tracing import trace
from helpers.exporting_cases import exported, module

SIZES = ({0: Dim("rows", min=1, max=64)},)


def factor(x):
    return 1 if len(x.shape) > 1 and x.shape[0] > 1 else 100


class Branches(nn.Module):
    def forward(self, x):
        return x * 100 if x.shape[0] == 1 else x + 1


class AsksAHelper(nn.Module):
    def forward(self, x):
        return x * factor(x)


class Clamps(nn.Module):
    def forward(self, x):
        return x / max(x.shape[0] - 1, 1)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x, mask=None):
        y = self.layer(x) if mask is None and not self.training else x
        return y + 1


def as_given(model, form, folder):
    if form == "module":
        return model, (torch.ones(4, 2),), SIZES
    program = torch.export.export(model, (torch.ones(4, 2),), dynamic_shapes=SIZES)
    torch.export.save(program, folder / "program.pt2")
    return program if form == "program" else torch.export.load(folder / "program.pt2"), None


FORMS = pytest.mark.parametrize("form", ["module", "program", "saved"])


@FORMS
@pytest.mark.parametrize("kind", [Branches, AsksAHelper])
def test_a_size_that_takes_another_branch_is_refused(kind, form, tmp_path):
    with pytest.warns(UserWarning, match=r"test_size_one.py:\d+ .* another way"):
        run = exported(tmp_path, *as_given(kind(), form, tmp_path))
    assert_close(run(torch.ones(2, 2)), kind()(torch.ones(2, 2)))
    with pytest.raises(ValueError, match="x"):
        run(torch.ones(1, 2))


@FORMS
@pytest.mark.parametrize("kind", [Plain, Clamps])
@pytest.mark.filterwarnings("error::UserWarning", "ignore:The given buffer is not writable")  # 2.11's and 2.12's load
def test_any_other_takes_a_size_of_one(kind, form, tmp_path):
    model, x = kind().eval(), torch.randn(1, 2)
    assert_close(exported(tmp_path, *as_given(model, form, tmp_path))(x), model(x))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_module_whose_other_branch_computes_the_same_takes_a_size_of_one(tmp_path):
    def forward(self, x):
        positions = torch.arange(x.shape[1])[None] * torch.tensor(2) + self.start
        return x + (positions if x.shape[0] == 1 else positions.expand(x.shape[0], -1))

    model, x = module(forward, start=torch.ones(1)), torch.randn(1, 3)
    assert_close(exported(tmp_path, model, (torch.ones(4, 5),), ([Dim.AUTO] * 2,))(x), model(x))


def test_the_user_may_vouch_for_a_size_of_one(tmp_path):
    run = exported(tmp_path, *as_given(Branches(), "program", tmp_path), trust_size_one=True)
    assert run(torch.ones(1, 2)).tolist() == [[2, 2]]


def test_only_the_size_that_a_module_asks_about_is_refused(recwarn):
    def forward(self, x):
        y = x.flatten().contiguous() if x.shape[0] > 0 and x.shape[0] % (x.shape[1] - 1) else x
        return y * 2 if x.shape[1] == 1 else y

    with pytest.warns(UserWarning, match=rf"py:{forward.__code__.co_firstlineno + 2} .* x.shape\[1\] is 1"):
        assert trace(module(forward), (torch.ones(5, 4),), None, ([Dim.AUTO] * 2,)).least == {"forward": {(0, 1): 2}}
    with pytest.warns(UserWarning, match=r"x.shape\[[01]\] is 1"):
        trace(module(lambda self, x: x * 2 if x.numel() == 1 else x), (torch.ones(5, 4),), None, ([Dim.AUTO] * 2,))
    model = module(lambda self, x: x * 2 if x.shape[1] == 1 else x.flatten())
    trace(model, (torch.ones(5, 4),), None, ({0: Dim.AUTO, -1: Dim("n", min=2)},))
    assert not [warning for warning in recwarn if "castiron" in warning.filename]
