"""Layer norm as users write it by hand, beside the built-in one, on the CPU.

    python benchmarks/norms.py

Each figure is the built-in's time over that form's, both compiled by castiron.
"""

import argparse

import measure
import results
import torch
import torch.nn.functional as F
from contenders import runner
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    results.add_arguments(parser)
    kept = results.Results(parser.parse_args(), "cpu")
    measure.restart_keeping_freed_memory()
    forms = (built_in, mean_of_squares, var_mean, mean_then_var)
    for rows, width in SHAPES:
        args = torch.randn(rows, width), torch.randn(width), torch.randn(width)
        runs = {form.__name__: runner(Job(form, args), backend="castiron", dynamic=False) for form in forms}
        for run in runs.values():
            torch.testing.assert_close(run(), built_in(*args))
        times = measure.alternate(runs, "cpu", rounds=51, round_seconds=0.01)
        first = times.pop("built_in")
        ratios = {form: first / time for form, time in times.items()}
        print(
            f"{rows} x {width}: built in {first * 1e6:.0f} us", *(f"{k} {x:.2f}" for k, x in ratios.items()), sep="  "
        )
        kept.add({"rows": rows, "width": width, "built_in": first, "ratios": ratios})


if __name__ == "__main__":
    main()
