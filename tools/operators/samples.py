"""Chooses samples, and the way in which each is run. Importing this freezes PyTorch's global flags."""

import itertools
import random
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._pytree import tree_flatten, tree_unflatten

SAMPLES = 3
_PICK_AMONG_EQUALS = ("kthvalue", "median", "mode", "msort", "nanmedian", "sort", "topk")
_REFUSED = torch.bool, torch.int64, torch.uint8, torch.float16, torch.complex64, torch.bfloat16
# The dtype of a sample's floats, and that of one of its tensors.
_MIXES = (
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, torch.float16),
    (torch.float32, torch.float64),
    (torch.float32, torch.int32),
    (torch.float32, torch.bool),
)
OPERATORS = {op.full_name: op for op in opinfo.op_db}
# Operators of those families that PyTorch also keeps outside their namespaces.
_OLD_NAMES = {
    "linear algebra": "cholesky cholesky_inverse cholesky_solve geqrf logdet lu lu_solve lu_unpack matrix_exp norm.nuc "
    "ormqr pca_lowrank pinverse qr svd svd_lowrank triangular_solve",
    "FFT": "istft stft",
    "sparse": "to_sparse",
    "special": "digamma erfinv i0 igamma igammac polygamma",
}


def family(name: str) -> str:
    for prefix, found in {
        "linalg.": "linear algebra",
        "fft.": "FFT",
        "sparse.": "sparse",
        "special.": "special",
    }.items():
        if name.startswith(prefix) or {name, name.partition(".")[0]} & set(_OLD_NAMES[found].split()):
            return found
    return "general"


@dataclass
class Case:
    label: str
    function: Callable
    tensors: list[torch.Tensor]
    dynamic: bool
    gradient: bool
    any_values: bool  # the result is uninitialised
    ties: bool  # the result tells which of some equal elements was picked, which PyTorch leaves open


class _Name(str):
    __repr__ = str.__str__


def _case(op, sample, label: str, strided: bool, dynamic: bool, gradient: bool, operator=None) -> Case:
    if strided and "as_strided" not in op.name:  # its samples count on the layout that they were made with
        sample = sample.noncontiguous()
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs), lambda x: isinstance(x, torch.Size))
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    # The samples of random operators call them through a wrapper that resets the seed, which can't be traced.
    seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    operator = operator or (_unseeded(op.op) if seeded else op.op)
    # Spelled out, since Dynamo is slow to trace the rebuilding of a tree.
    names = [_Name(f"x{n}" if n in places else f"constants[{n}]") for n in range(len(leaves))]
    first, args, kwargs = tree_unflatten(names, structure)
    parameters = ", ".join(f"x{n}" for n in places)
    source = f"lambda operator, constants: lambda {parameters}: operator({first!r}, *{args!r}, **{kwargs!r})"
    function = eval(source, {"torch": torch})(operator, [None if n in places else x for n, x in enumerate(leaves)])
    turns = (
        "strided" if strided else "contiguous",
        "dynamic" if dynamic else "static",
        "gradient" if gradient else "forward",
    )
    any_values = "empty" in op.name or op.name in ("resize_", "resize_as_")
    picks = op.name in _PICK_AMONG_EQUALS and not sample.kwargs.get("stable")
    ties = picks and not sample.input.is_complex() and sample.input.nan_to_num().unique().numel() < sample.input.numel()
    return Case(" ".join((label, *turns)), function, [leaves[n] for n in places], dynamic, gradient, any_values, ties)


def _unseeded(function: Callable) -> Callable:
    def call(op, *args, **kwargs):
        return op(*args, **kwargs)

    scope = function.__globals__ | {"wrapper_set_seed": call}
    return type(function)(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)


def _converted(sample, places: Container[int], dtype: torch.dtype):
    """With the tensors of these numbers in another dtype."""
    numbers = itertools.count()
    return sample.transform(lambda x: x.to(dtype) if torch.is_tensor(x) and next(numbers) in places else x)


def _tensors(sample) -> list[torch.Tensor]:
    return [x for x in tree_flatten((sample.input, sample.args, sample.kwargs))[0] if isinstance(x, torch.Tensor)]


def _is_dense(sample) -> bool:
    return all(x.layout is torch.strided for x in _tensors(sample))


def error_cases(name: str, device: str, seed: int) -> Iterator[Case]:
    """The calls that PyTorch lists as errors, and a sample in each dtype that the operator doesn't take."""
    op = OPERATORS[name]
    torch.manual_seed(seed)
    for n, error in enumerate(op.error_inputs(device) if op.error_inputs_func else ()):
        if _is_dense(error.sample_input):
            yield _case(op, error.sample_input, f"error #{n}", False, False, False)
    for dtype, (n, sample) in zip(_REFUSED, itertools.cycle(_float_samples(op, device, seed, 1))):
        if dtype not in op.supported_dtypes(device):
            floats = [place for place, x in enumerate(_tensors(sample)) if x.is_floating_point()]
            yield _case(op, _converted(sample, floats, dtype), f"as {dtype} #{n}", False, False, False)


def mixed_cases(name: str, device: str, seed: int) -> Iterator[Case]:
    """Samples in which one tensor has another dtype than the rest. Eager promotes some, and refuses others."""
    op, choices = OPERATORS[name], random.Random(f"{name} mixed {seed}")
    for (rest, one), (n, sample) in zip(_MIXES, itertools.cycle(_float_samples(op, device, seed, 2))):
        tensors = _tensors(sample)
        floats = [place for place, x in enumerate(tensors) if x.is_floating_point()]
        place = choices.randrange(len(tensors))
        mixed = _converted(_converted(sample, floats, rest), [place], one)
        gradient = op.supports_autograd and choices.random() < 0.5
        for x in _tensors(mixed):
            x.requires_grad_(gradient and x.is_floating_point())
        yield _case(op, mixed, f"{rest} with tensor {place} as {one} #{n}", False, False, gradient)


def writing_cases(name: str, device: str, seed: int) -> Iterator[Case]:
    """Samples that write their result, in place or to `out`, in another dtype. Eager casts some, and refuses others."""
    op = OPERATORS[name]
    for n, sample in _float_samples(op, device, seed, 1)[:1]:
        if op.inplace_variant and torch.is_tensor(sample.input) and hasattr(torch.Tensor, method := f"{op.name}_"):
            for dtype in (torch.int64, torch.bool, torch.bfloat16):
                written, label = _converted(sample, [0], dtype), f"in place to {dtype} #{n}"
                yield _case(op, written, label, False, False, False, getattr(torch.Tensor, method))
        if op.supports_out and torch.is_tensor(result := op(sample.input, *sample.args, **sample.kwargs)):
            for dtype in (torch.int64, torch.float64) if result.layout is torch.strided else ():
                out = torch.zeros(result.shape, dtype=dtype, device=device)
                written = opinfo.SampleInput(sample.input, args=sample.args, kwargs={**sample.kwargs, "out": out})
                yield _case(op, written, f"out to {dtype} #{n}", False, False, False)


def _float_samples(op, device: str, seed: int, fewest_tensors: int) -> list[tuple[int, Any]]:
    """With their numbers, in an order that the seed picks. Eager lets much pass if a tensor is empty."""
    if torch.float32 not in op.supported_dtypes(device) or "jiterator" in op.name:
        return []
    torch.manual_seed(seed)
    samples = [
        (n, sample)
        for n, sample in enumerate(op.sample_inputs(device, torch.float32, set_seed=False))
        if _is_dense(sample) and len(tensors := _tensors(sample)) >= fewest_tensors and all(map(torch.numel, tensors))
    ]
    return random.Random(f"{op.full_name} {seed}").sample(samples, len(samples))


def cases(name: str, dtype_name: str, device: str, seed: int) -> Iterator[Case]:
    if special := {"errors": error_cases, "mixed": mixed_cases, "writes": writing_cases}.get(dtype_name):
        yield from special(name, device, seed)
        return
    op, dtype = OPERATORS[name], getattr(torch, dtype_name)
    if dtype not in op.supported_dtypes(device) or "jiterator" in name:
        return
    choices = random.Random(f"{name} {dtype_name} {seed}")
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    torch.manual_seed(seed)
    samples = list(op.sample_inputs(device, dtype, requires_grad=differentiable, set_seed=False))
    # Each way of running gets a turn and is left out once, in an order that the seed picks.
    ways = [choices.sample([True, False, choices.random() < 0.5], SAMPLES) for _ in range(3)]
    chosen = choices.sample(range(len(samples)), min(SAMPLES, len(samples)))
    for n, strided, dynamic, gradient in zip((chosen * SAMPLES)[:SAMPLES], *ways, strict=False):
        if all(t.layout is torch.strided for t in tree_flatten(samples[n].input)[0] if isinstance(t, torch.Tensor)):
            yield _case(op, samples[n], f"{dtype_name} #{n}", strided, dynamic, gradient and differentiable)
