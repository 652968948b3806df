"""Positions and sizes that are known only at run time."""

import pytest
import torch
import torch.nn.functional as F


def test_index_arithmetic_is_exact_for_every_size(agrees):
    def fn(x):
        line = x.t().flatten().repeat(2).flip(0)
        return line[3::4].roll(-5) + 1, F.interpolate(x[None, None], scale_factor=1.5), x[:, -2:] * x.shape[0] ** 0.5

    agrees(fn, *[(torch.randn(shape),) for shape in [(5, 7), (9, 4), (6, 6)]], dynamic=True)


def test_a_gradient_whose_size_comes_from_a_float(agrees):
    def fn(x):
        return F.pad(F.interpolate(x, scale_factor=1.7, mode="linear"), (1, 0)).repeat(1, 1, 2)

    agrees(fn, *[(torch.randn(2, 3, n, requires_grad=True),) for n in (5, 8)], dynamic=True)


def test_a_reduction_over_sizes_that_may_be_negative(agrees):
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    agrees(lambda x, padding: F.pad(x, padding, "replicate"), (x, (-2, 3, 2, -2)), dynamic=True)


def test_negative_indices_count_from_the_end_of_their_own_dimension(agrees):
    def fn(x, i, j):
        return x[i, :, j], x[:, i], x.take(j * 9), x.index_put((i, i, j.clamp(max=-1)), x[0, 0, 0], accumulate=True)

    agrees(fn, (torch.randn(3, 4, 9), torch.randint(-3, 3, (20,)), torch.randint(-9, 9, (20,))))


def test_a_scatter_is_complete_before_it_is_read(agrees):
    def fn(x, group):
        index = group[:, None].expand_as(x)
        blank = x.new_zeros(3, 2)
        return x - blank.index_add(0, group, x)[group], blank.scatter_reduce(0, index, x, "mean", include_self=False)

    agrees(fn, *[(torch.randn(40, 2), torch.randint(groups, (40,))) for groups in (1, 3)])


def test_slices_of_a_size_that_comes_from_data(agrees):
    def fn(x):
        hits = (x > 0).nonzero()[:, 0]
        return hits[2:] + 1, hits[:-1] * 1, x[hits[1::2]].sum()

    agrees(fn, *[(torch.arange(9.0) - shift,) for shift in (2, 7, 20)])


def test_numbers_read_from_tensors(agrees):
    def fn(x, count, scale):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n < 6)
        return x[:n] * scale.item(), x[n].clone(), torch.arange(n, device=x.device), n * 2, n > 2

    compiled = agrees(fn, *[(torch.randn(6), torch.tensor(n), torch.tensor(0.5 * n)) for n in (4, 0)])
    with pytest.raises(RuntimeError, match="at most 5|<= 5|< 6"):
        compiled(torch.randn(6), torch.tensor(6), torch.tensor(1.0))


BAD = {
    "index": lambda table, at: table.exp()[at] + 1,
    "embedding": lambda table, at: F.embedding(at, table),
    "sliced away": lambda table, at: (table[at] + 1)[:1, :4] * 2,
    "scatter": lambda table, at: table.index_add(0, at, table[:2]),
    "class": lambda table, at: F.cross_entropy(table[:2, :4], at),
}


@pytest.mark.parametrize("name", BAD)
def test_a_position_out_of_range_raises_and_names_the_line(name):
    compiled, table = torch.compile(BAD[name], backend="castiron"), torch.randn(4, 40000)
    for bad in (4, -5):
        with pytest.raises(IndexError, match="test_dynamic_indices.py"):
            compiled(table, torch.tensor([1, bad]))
    torch.testing.assert_close(compiled(table, torch.tensor([3, 0])), BAD[name](table, torch.tensor([3, 0])))


def test_a_class_out_of_range_has_no_one_hot_row():
    compiled = torch.compile(lambda classes: F.one_hot(classes, 2), backend="castiron", fullgraph=True)
    assert compiled(torch.tensor([1, 0])).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(RuntimeError, match="one_hot"):
        compiled(torch.tensor([1, 2]))


def test_the_largest_of_no_elements_is_an_error():
    compiled = torch.compile(lambda x: x[x > 0].max(), backend="castiron", fullgraph=True)
    assert compiled(torch.tensor([-1.0, 3.0])) == 3
    with pytest.raises(RuntimeError, match="empty"):
        compiled(torch.tensor([-1.0, -3.0]))


def test_integer_division_by_zero_raises():
    compiled = torch.compile(lambda x, y: x // y + x % y, backend="castiron")
    assert compiled(torch.tensor([7, -7]), torch.tensor([2, 2])).tolist() == [4, -3]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.tensor([7, -7]), torch.tensor([2, 0]))


def test_a_gradient_whose_size_is_a_power(agrees):
    def fn(x):
        return x.sum() * x.new_ones(2 ** len(x))

    agrees(fn, *[(torch.randn(n, requires_grad=True),) for n in (3, 4)], dynamic=True)
