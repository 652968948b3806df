import pytest

from tools.fuzz.graphs import check


@pytest.mark.parametrize("machine", ["interpreted-cpu", "interpreted-gpu"])
def test_random_graphs_keep_their_meaning(machine):
    for seed in range(150):
        check(seed, machine)
