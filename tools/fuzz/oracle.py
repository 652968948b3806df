"""Tells a wrong result from one that is only rounded otherwise.

A program can magnify a rounding error without limit: it cancels, compares and truncates. So where a result differs
from eager's, eager runs again with noise of a few units in the last place on every inexact value, and the difference
counts only if it is well beyond what that noise does to the same element.
"""

import functools
import random
import re
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .case import data

_APPROXIMATE = re.compile(
    "exp(?!and)|log(?!ical)|sin|cos|tan|erf|sqrt|pow|soft|norm|var|std|mean|sigmoid|elu\\b|silu|avg"
)
_TRIALS, _FULL_TRIALS = 24, 12


def observe(case, function, sizes, device):
    """All that a caller can see: the results, their gradients, and the whole memory of each input afterwards."""
    inputs = case.inputs(sizes, device)
    learned = [x.requires_grad_() for x in inputs if case.gradients and x.is_floating_point() and x._base is None]
    # What oneDNN makes of an infinity depends on the processor.
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
        results = list(function(*inputs))
        seen = {f"result {n}": result for n, result in enumerate(results)}
        if results := [result for result in results if result.requires_grad]:
            seeds = [data(x.shape, "float32", n, device=device).to(x.dtype) for n, x in enumerate(results)]
            gradients = torch.autograd.grad(results, learned, seeds, materialize_grads=True)
            seen |= {f"gradient {n}": gradient for n, gradient in enumerate(gradients)}
    seen |= {f"input {n}": x.new_empty(0).set_(x.untyped_storage()) for n, x in enumerate(inputs)}
    return {name: tensor.detach() for name, tensor in seen.items()}


def _spaced(x):
    return torch.stack([x, x], -1)[..., 0] if isinstance(x, torch.Tensor) else x


def _nearly_equal(a, b):
    room = 64 * torch.finfo(a.dtype).eps * (a.itemsize > 2)
    return torch.isclose(a.double(), torch.as_tensor(b, device=a.device).double(), room, room)


class _Noise(TorchDispatchMode):
    def __init__(self, trial):
        super().__init__()
        self.trial, self.generator = trial, torch.Generator().manual_seed(trial)
        self.random = random.Random(trial)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        # A disturbance early on can hide what a later one would show, so some trials pass over half of the operators.
        if self.trial >= _FULL_TRIALS and self.random.random() < 0.5:
            return op(*args, **(kwargs or {}))
        if self.started and self.trial > 1 and name.endswith("norm"):  # which cancels within, against its mean
            args = args[0].clone(), *args[1:]
            self.disturb(args[0], True)
        result = op(*args, **(kwargs or {}))
        if self.trial == 10 and name in ("eq", "ne") and args[0].is_floating_point():
            return _nearly_equal(*args) == (name == "eq")  # noise alone never makes two values equal
        if self.trial % 2 and name.endswith("_backward") and isinstance(result, torch.Tensor):
            # Some of eager's kernels treat NaN one way in whole vectors, and another way in single elements.
            result.copy_(op(*map(_spaced, args), **(kwargs or {})))
        if not op.is_view and name not in ("set_", "_unsafe_view") and "empty" not in name and self.started:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and 0 not in tensor.stride():
                    self.disturb(tensor, bool(_APPROXIMATE.search(name)))
        return result

    def disturb(self, tensor, approximate):
        x, epsilon = tensor.double(), torch.finfo(tensor.dtype).eps
        signs = torch.randint(2, x.shape, generator=self.generator).to(x.device) * 2 - 1
        signs = signs if self.trial > 1 else torch.full_like(signs, 2 * self.trial - 1)
        exact = (x * 16 == (x * 16).round()) & (x.abs() * 32 * epsilon < 1)
        scale = x.abs() + 1 if approximate else x.abs() * ~exact
        noisy = x + (signs * scale * epsilon * (1 if tensor.itemsize == 2 else 8)).nan_to_num(0, 0, 0)
        if self.trial == 11 and tensor.itemsize > 2:  # what nearly cancels may also cancel exactly
            noisy = noisy.masked_fill(noisy.abs() < 64 * epsilon, 0)
        tensor.copy_(torch.where(noisy == 0, signs * 0.0, noisy))


class Oracle:
    def __init__(self, case, sizes, device):
        self.case, self.sizes, self.device = case, sizes, device
        self.expected = observe(case, case.function(device), sizes, device)

    @functools.cached_property
    def spread(self):
        """How far the noise moves each element. That is infinite if it changes what kind of number it is."""
        spread = {name: torch.zeros_like(x, dtype=torch.float64) for name, x in self.expected.items()}
        function = self.case.function(self.device)
        for trial in range(_TRIALS):
            noise = _Noise(trial)

            def noisy(*inputs, noise=noise):
                noise.started = True
                return function(*inputs)

            noise.started = False
            with noise:
                seen = observe(self.case, noisy, self.sizes, self.device)
            for name, x in self.expected.items():
                moved = _distance(seen[name], x) if seen[name].shape == x.shape else torch.tensor(torch.inf)
                spread[name] = spread[name].maximum(
                    moved if x.is_floating_point() else moved.where(moved == 0, torch.inf)
                )
        if self.device != "cpu":  # what eager's own kernels disagree on, such as a norm of infinity, is left open
            for name, x in observe(self.case, self.case.function("cpu"), self.sizes, "cpu").items():
                if x.shape == spread[name].shape:
                    spread[name] = spread[name].maximum(_distance(x.to(self.device), self.expected[name]))
        return spread

    def objection(self, seen):
        """What is wrong with these observations, if anything."""
        for name, x in self.expected.items():
            y = seen.get(name, torch.zeros(()).expand(0, 0))
            if y.shape != x.shape and name in seen and self.spread[name].isinf().all() and y.dtype == x.dtype:
                continue  # a size that depends on rounding
            if (y.shape, y.dtype) != (x.shape, x.dtype):
                return f"wrong type: {name} is {y.dtype}{list(y.shape)}, not {x.dtype}{list(x.shape)}"
            distance = _distance(y, x)
            slack = 4 * torch.finfo(x.dtype).eps * x.double().abs().nan_to_num(0, 0) if x.is_floating_point() else 0
            if (distance > slack).any() and (wrong := distance > slack + 4 * self.spread[name]).any():
                at = tuple(wrong.nonzero()[0].tolist())
                return (
                    f"wrong value: {name}{list(at)} is {y[at]}, not {x[at]} ({int(wrong.sum())} of {x.numel()} differ)"
                )
            if name.startswith("result") and _layout(y) != _layout(x):
                return f"wrong strides: {name} has {y.stride()}, not {x.stride()}"
        if _sharing(seen) != _sharing(self.expected):
            return f"wrong aliasing: {_sharing(seen)}, not {_sharing(self.expected)}"
        return None


def _distance(a, b):
    if not a.is_floating_point():
        return (a != b).double()
    same = (a == b) | (a.isnan() & b.isnan())
    return (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _layout(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _sharing(seen):
    groups = {}
    for name, x in seen.items():
        if x.numel() and not name.startswith("gradient"):
            groups.setdefault(x.untyped_storage().data_ptr(), []).append(name)
    return [names for names in groups.values() if len(names) > 1]
