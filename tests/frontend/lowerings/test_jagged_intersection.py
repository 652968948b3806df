"""The multiset intersection of two jagged lists, row by row, against collections.Counter."""

import itertools
import random
import runpy
from collections import Counter

import pytest
import torch

from helpers import ROOT
from helpers.scheduling import Compiled

intersect_rows = runpy.run_path(str(ROOT / "benchmarks" / "workloads.py"))["intersect_rows"]


def jagged(rows, device):
    offsets = [0, *itertools.accumulate(map(len, rows))]
    ids = torch.tensor([*itertools.chain(*rows)], device=device)
    return ids, torch.tensor(offsets, dtype=torch.int32, device=device), max(map(len, rows))


def random_rows(count, longest, ids):
    return [
        random.choices(ids, k=longest if n == 1 else random.choice([0, random.randrange(longest)]))
        for n in range(count)
    ]


def cases(long):
    random.seed(0)
    yield random_rows(13, 29, range(20)), random_rows(13, 23, range(20))
    yield random_rows(5, 9, range(10)), random_rows(5, 12, range(10, 20))  # no overlap
    yield random_rows(6, 20, [7]), random_rows(6, 3, [7])  # all ids equal
    if long:
        yield random_rows(3, long, range(-50, 900)), random_rows(3, long // 2, range(900))
    yield [[1, 2, 2], []], [[], [2, 1, 1]]  # Dynamo itself compiles again for a width of 2


def test_one_compile_matches_a_counter_on_all_lengths_and_widths(machine):
    compiled, device = (
        Compiled(intersect_rows, machine, dynamic=True, strict=True),
        "cuda" if machine == "cuda" else "cpu",
    )
    for a, b in cases(0 if machine == "interpreted-gpu" else 20000):
        ids, offsets, lengths = compiled.run(*jagged(a, device), *jagged(b, device))
        wanted = [sorted((Counter(x) & Counter(y)).elements()) for x, y in zip(a, b, strict=True)]
        assert lengths.tolist() == list(map(len, wanted))
        assert [ids[start:stop].tolist() for start, stop in itertools.pairwise(offsets.tolist())] == wanted
    assert len(compiled.programs) == 1
    assert len(compiled.launches) <= 8


def test_one_compile_serves_a_width_of_two_if_dynamo_is_told_to():
    compiled = Compiled(intersect_rows, "cpu", dynamic=True, strict=True)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        for a, b in ((9, 7), (2, 5), (6, 2), (2, 2)):
            args = *jagged(random_rows(9, a, range(3)), "cpu"), *jagged(random_rows(9, b, range(3)), "cpu")
            torch.testing.assert_close(compiled.run(*args), intersect_rows(*args))
    assert len(compiled.programs) == 1


@pytest.mark.parametrize("machine", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bad_offsets_give_eagers_result_or_an_error(machine):
    compiled = Compiled(intersect_rows, machine)
    ids, good = torch.arange(12) % 5, torch.tensor([0, 4, 8, 12], dtype=torch.int32)
    for offsets in ([0, 9, 3, 12], [0, 4, 8, 2**31 - 1], [-3, 4, 8, 12], [-(2**31), 4, 8, 12], [12, 8, 4, 0]):
        args = ids, torch.tensor(offsets, dtype=torch.int32), 6, ids.flip(0), good, 4
        moved = [x.to(machine) if isinstance(x, torch.Tensor) else x for x in args]
        try:
            wanted = intersect_rows(*args)
        except IndexError:
            with pytest.raises(IndexError, match="out of range"):
                compiled.run(*moved)
        else:
            torch.testing.assert_close(compiled.run(*moved), wanted, check_device=False)
    assert len(compiled.launches) <= 8
