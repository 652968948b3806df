"""Layer norm as users write it by hand, beside the built-in one, on the CPU.

    python benchmarks/norms.py

Each figure is the built-in's time over that form's, both compiled by castiron.
"""

import os
import statistics
import sys

import torch
import torch.nn.functional as F
from compare import KEEP_FREED_MEMORY, runner, seconds
from workloads import Job

import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)

SHAPES = ((512, 768), (8192, 1024))  # one that stays in the caches, and one that doesn't


def built_in(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def mean_of_squares(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias


def var_mean(x, weight, bias):
    variance, mean = torch.var_mean(x, -1, keepdim=True, correction=0)
    return (x - mean) * (variance + 1e-5).rsqrt() * weight + bias


def mean_then_var(x, weight, bias):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt() * weight + bias


def main() -> None:
    if not KEEP_FREED_MEMORY.items() <= os.environ.items():  # glibc reads them as a process starts
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_FREED_MEMORY)
    forms = (built_in, mean_of_squares, var_mean, mean_then_var)
    for rows, width in SHAPES:
        args = torch.randn(rows, width), torch.randn(width), torch.randn(width)
        runs = [runner(Job(form, args), backend="castiron", dynamic=False) for form in forms]
        for run in runs:
            torch.testing.assert_close(run(), built_in(*args))
        calls = max(2, int(0.01 / seconds(runs[0], "cpu", 2)))
        rounds = [[seconds(run, "cpu", calls) for run in runs] for _ in range(51)]
        first, *others = map(statistics.median, zip(*rounds, strict=True))
        ratios = (f"{form.__name__} {first / time:.2f}" for form, time in zip(forms[1:], others, strict=True))
        print(f"{rows} x {width}: built in {first * 1e6:.0f} us", *ratios, sep="  ")


if __name__ == "__main__":
    main()
