"""Buffers that live at the same time must not share a byte."""

import itertools
import random

import pytest

from castiron.serving.packing import FOREVER, SLAB, Need, Packer


@pytest.mark.parametrize("seed", range(20))
def test_buffers_lie_inside_slabs_and_apart(seed):
    draw = random.Random(seed)
    slabs = [draw.randint(1, 60) for _ in range(draw.randint(0, 3))]
    packer, placed = Packer(slabs), []
    for _ in range(60):
        need = Need(draw.randint(1, 20), first := draw.randint(0, 30), draw.choice([first, first + 5, FOREVER]))
        address = packer.take_one_of([at for at, _ in placed[::7]], need)
        if address is None:
            address = draw.choice([packer.take_lowest, packer.take_highest])(need)
        placed.append((address, need))
    slabs.append(packer.overflow)
    assert all(at % SLAB + need.size <= slabs[at // SLAB] for at, need in placed)
    for (a, one), (b, other) in itertools.combinations(placed, 2):
        assert one.last < other.first or other.last < one.first or a + one.size <= b or b + other.size <= a


def test_a_buffer_takes_the_place_of_dead_ones():
    packer = Packer([10])
    assert [packer.take_lowest(Need(5, 0, last)) for last in (1, 2)] == [0, 5]
    assert packer.take_highest(Need(8, 3, FOREVER)) == 2 and packer.overflow == 0
