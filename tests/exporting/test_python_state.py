"""An export repeats the first call of its module, so one whose later calls compute something else is refused."""

import copy
import itertools
import random
import re
import warnings
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import castiron
from castiron.exporting.tracing import trace
from helpers.exporting_cases import exported, module

CALLS, SEEN = 0, []


@dataclass(slots=True)
class Clock:
    now: int = 0

    def tick(self):
        self.now += 1
        return self.now


def next_call():
    global CALLS
    CALLS += 1
    return CALLS


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


class Stateful(nn.Module):
    """Each method is a forward."""

    shared = 0

    def __init__(self, forward):
        super().__init__()
        self.forward = getattr(self, forward)
        self.step, self.hidden, self.older, self.length = 0, None, None, None
        self.table, self.history, self.window = {"step": 0}, [], deque(maxlen=8)
        self.clock, self.box, self.count = Clock(), SimpleNamespace(numbers=[0]), counter()
        self.array, self.ids = np.zeros(3, np.float32), itertools.count() if forward == "an_iterator" else None
        self.scale = nn.Parameter(torch.full((3,), 2.0))
        self.register_buffer("keys", None)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("turns", torch.zeros(3))

    def a_number(self, x):
        self.step += 1
        return x * self.step

    def a_size(self, x):
        self.step += x.shape[0]
        return x + self.step

    def a_dict(self, x):
        self.table["step"] += 1
        return x * self.table["step"]

    def a_tuple(self, x):
        self.hidden = (x, x) if self.hidden is None else (self.hidden[0] + x, x)
        return self.hidden[0] * 1

    def a_list(self, x):
        self.history.append(x)
        return torch.stack(self.history).sum(0)

    def an_object(self, x):
        return x * self.clock.tick()

    def a_nested_list(self, x):
        self.box.numbers[0] += 1
        return x * self.box.numbers[0]

    def a_global(self, x):
        return x * next_call()

    def a_class(self, x):
        Stateful.shared += 1
        return x * Stateful.shared

    def a_cell(self, x):
        return x * self.count()

    def an_iterator(self, x):
        return x * next(self.ids)

    def an_array(self, x):
        self.array += 1
        return x * torch.from_numpy(self.array)

    def a_late_change(self, x):
        self.step += 1
        return x * 2 if self.step > 500 else x + 1

    def a_rare_change(self, x):
        self.step += 1
        return x + 1 if self.step % 50 else x * 2

    def a_full_window(self, x):
        self.window.append(1)
        return x * 2 if len(self.window) == 8 else x + 1

    def a_delay(self, x):
        self.older, self.hidden = self.hidden, x
        return x + 1 if self.older is None else self.older + 1

    def a_buffer_that_was_none(self, x):
        self.keys = x * 2 if self.keys is None else self.keys
        return x + self.keys

    def a_parameter(self, x):
        self.scale = nn.Parameter(self.scale + 1)
        return x * self.scale

    def a_sum_in_place(self, x):
        self.hidden = torch.zeros(3) if self.hidden is None else self.hidden
        return x + self.hidden.add_(1)

    def a_copy_of_state(self, x):
        self.hidden = self.total.clone() if self.hidden is None else self.hidden
        self.total += x.sum(0)
        return x + self.hidden

    def the_first_size(self, x):
        self.length = self.length or x.shape[0]
        return x / self.length

    def a_write_to_a_buffer(self, x):
        self.step += 1
        self.total += self.step
        return x + 1

    def a_random_number(self, x):
        return x * random.random()

    # These are harmless.

    def a_flag(self, x):
        self.seen = True
        return x * 2

    def a_record(self, x):
        self.step += 1
        self.history.append(y := x.relu())
        SEEN.append(f"{self.step:5d}" if self.step % 100 == 0 else y.shape)
        return y * self.scale.to(x.dtype)

    def a_lazy_table(self, x):
        if self.hidden is None:
            self.hidden = (self.scale * torch.tensor([1.0, 2, 3])).cos()
        with torch.autocast("cpu", enabled=False):
            return x * self.hidden

    def a_table_for_each_size(self, x):
        if self.length != x.shape[0]:
            self.length, self.hidden = x.shape[0], torch.arange(x.shape[0])[:, None]
        return x + self.hidden

    def state_beside_a_record(self, x):
        self.hidden = self.total.add_(x.sum(0)) * 1
        self.turns = self.turns + 1
        return self.hidden + self.turns


SIZES = ({0: Dim.AUTO},)
LASTING = {
    **dict.fromkeys(("a_number", "a_size", "a_late_change", "a_rare_change", "a_write_to_a_buffer"), "step"),
    **dict.fromkeys(("a_tuple", "a_delay", "a_sum_in_place", "a_copy_of_state"), "hidden"),
    "a_dict": "table['step']",
    "a_list": "history",
    "an_object": "clock.now",
    "a_nested_list": "box.numbers",
    "a_global": "the global CALLS",
    "a_class": "Stateful.shared",
    "a_cell": "count",
    "an_iterator": "ids",
    "an_array": "array",
    "a_full_window": "window",
    "a_buffer_that_was_none": "keys",
    "a_parameter": "scale",
    "the_first_size": "length",
    "a_random_number": "random",
}


def model_of(forward):
    """Only what this method names is within its reach."""
    made = type("Model", (Stateful,), {"forward": getattr(Stateful, forward)})(forward)
    del made.forward
    return made


@pytest.mark.parametrize("forward", LASTING)
def test_state_that_lasts_is_refused_by_name(forward):
    model = model_of(forward)
    with pytest.raises(castiron.CastironError, match=rf"changes {re.escape(LASTING[forward])}.* in a buffer"):
        trace(model, (torch.ones(4, 3),), None, SIZES)
    assert (model.step, model.hidden, model.keys, model.history, model.clock) == (0, None, None, [], Clock())
    assert CALLS == Stateful.shared == 0 and model.count() == 1 and not model.array.any()


@pytest.mark.parametrize(
    "forward", ["a_flag", "a_record", "a_lazy_table", "a_table_for_each_size", "state_beside_a_record"]
)
def test_a_harmless_assignment_exports(forward, tmp_path):
    model = model_of(forward)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run = exported(tmp_path, nn.Sequential(model), (torch.ones(4, 3),), SIZES)
    assert not SEEN and not hasattr(model, "seen")
    for x in (torch.randn(rows, 3) for rows in (4, 4, 7)):
        assert_close(run(x), model(x))
    SEEN.clear()


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_layers_that_keep_their_own_records_export(tmp_path):
    model = module(lambda self, x: F.relu(self.recurrent(self.normed(x))[0]))
    model.normed, model.recurrent = nn.utils.weight_norm(nn.Linear(3, 3)), nn.GRU(3, 3)
    x = torch.randn(2, 3)
    assert_close(exported(tmp_path, model, (x,))(x), model(x))


def test_a_write_that_the_caller_would_miss_is_refused():
    def assigns_data(self, x, cache):
        x.data = x.sign()

    def appends(self, x, cache):
        cache["keys"].append(x * 2)

    def counts(self, x, cache):
        cache["calls"] += 1
        return x * 2

    def returns_what_it_appends(self, x, cache):
        cache["keys"].append(x * 2)
        return cache["keys"]

    args = torch.ones(3), {"keys": [torch.ones(3)], "calls": 5}
    for forward, words in (
        (assigns_data, f"test_python_state.py:{assigns_data.__code__.co_firstlineno + 1} assigns to a tensor's .data"),
        (appends, "container that it is given"),
        (counts, "container that it is given"),
    ):
        with pytest.raises(castiron.CastironError, match=words):
            trace(module(forward), copy.deepcopy(args), None, None)
    trace(module(returns_what_it_appends), args, None, None)


@pytest.mark.parametrize("inner", [False, True])
def test_buffers_may_trade_places(inner, tmp_path):
    def forward(self, x):
        self.a, self.b = self.b, self.a
        return x * self.a

    model, x = module(forward, a=torch.tensor([1.0]), b=torch.tensor([2.0])), torch.ones(1)
    run = exported(tmp_path, nn.Sequential(model) if inner else model, (x,))
    assert [run(x).item() for _ in range(3)] == [2, 1, 2]
