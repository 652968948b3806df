"""What a program can tell about memory: strides, sharing, the order of reads and writes, and reinterpreted bytes."""

import pytest
import torch
import torch.nn.functional as F


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def test_a_read_sees_the_input_as_it_was_before_a_later_write(agrees):
    def fn(backup, state, queue, words):
        backup[1:] = state[1:]
        state.mul_(3)
        queue[:, :-3] = queue[:, 3:].clone()
        pieces = words.view(torch.uint8) ^ 5
        words[2] = 0
        return state.amax(0), queue + 1, pieces.view(torch.int64)

    agrees(
        fn,
        (
            torch.zeros(4, 6),
            torch.randn(4, 6),
            torch.randn(3, 40),
            torch.randint(-9999, 9999, (4, 6)).short()[:, :4].contiguous(),
        ),
    )


def test_as_strided_reads_a_temporary_in_eagers_order(agrees):
    def fn(x):
        made = x.roll(2, 2), x.flip(1), x.exp()[1:], torch.cat([x, x]), x.transpose(1, 3).logical_or(x[0, 0, 0, 0] > 0)
        return [y.as_strided((5, 4), (7, 3)).clone() for y in made], made[0]

    agrees(fn, (channels_last(2, 3, 4, 5),), (torch.randn(2, 3, 4, 5),))


def test_a_scaled_sum_has_eagers_strides():
    def fn(x, y):
        return x.add(y, alpha=2), x.sub(y, alpha=3)

    args = torch.randn(3, 1, 3).permute(2, 1, 0), torch.randn(3, 1)
    torch.testing.assert_close(torch.compile(fn, backend="castiron")(*args), fn(*args), check_stride=True)


def test_a_write_through_as_strided_lands_in_eagers_places(agrees):
    def fn(x):
        y = x.t() + 1
        y.as_strided((2, 3), (1, 4), 2).mul_(-2)
        return y

    agrees(fn, (torch.randn(4, 5),))


def test_a_write_through_unfold_leaves_the_other_elements(agrees):
    def fn(x):
        y = x + 1
        y.unfold(1, 2, 2).mul_(3)
        return y, x.unfold(0, 1, 2) * 2

    agrees(fn, (torch.randn(4, 6, requires_grad=True),))
    x = torch.randn(4, 5)
    with pytest.warns(RuntimeWarning, match="a write through `unfold`"):
        torch.testing.assert_close(torch.compile(fn, backend="castiron")(x), fn(x))


def test_as_strided_can_reach_the_gaps_of_an_argument(agrees):
    agrees(lambda x: x.as_strided((6,), (1,)) * 2, (torch.randn(4, 6)[1:, ::2],), fallbacks=["as_strided"])


def test_results_keep_eagers_strides_and_sharing(agrees):
    def fn(x):
        spaced = x.new_empty_strided(x.shape, (1, 9)).copy_(x.sin())
        whole = x.t().cos()
        return spaced, whole, whole[1:, 2], whole.view(torch.int32), x[2:], x.sum(0).expand(3, -1)

    agrees(fn, (torch.randn(6, 4),))


def test_operators_that_tracing_gives_other_strides_than_their_kernels(agrees):
    def fn(x, spaced, at):
        indexed = x[None][:, at], x[None][:, at[:, None] * (at > 0)], x[at], spaced.index_fill(1, at, 1.0)
        resized = F.interpolate(x[None], scale_factor=2.0)
        return indexed, resized, 2**x, torch.addr(x, x[0], x[1], beta=0), F.one_hot((x > 0).long(), 2)

    agrees(fn, (torch.randn(3, 3).t(), torch.randn(4, 2, 6).permute(1, 0, 2)[..., ::2], torch.tensor([2, 0, 1])))


@pytest.mark.parametrize("strides", [(1, 1, 1, 1), (1, 3, 1, 3), (3, 1, 1, 9)])
def test_strides_along_dimensions_of_size_one_order_a_result_as_in_eager(strides):
    def fn(x, y, at):
        return x[:, at], x[:, at[0]], x.logical_and(y), x.logaddexp(y), x // y, x.add(y, alpha=2)

    x, y = torch.rand(3).as_strided((1, 1, 3, 1), strides), torch.rand(4).as_strided((2, 2, 1, 1), (2, 1, 2, 2)) + 1
    args = x, y, torch.zeros(3, 2, dtype=torch.int64)
    for got, want in zip(torch.compile(fn, backend="castiron")(*args), fn(*args), strict=True):
        torch.testing.assert_close(got.squeeze(), want.squeeze(), check_stride=True)


def test_a_dimension_of_size_one_may_stand_outside_a_size_from_data():
    def fn(x, at):
        return x[x > 0].repeat(1, 3, 1)[:, at]

    args = torch.randn(9), torch.tensor([2, 0])
    torch.testing.assert_close(torch.compile(fn, backend="castiron", fullgraph=True)(*args), fn(*args))


def test_a_write_leaves_the_strides_as_they_were(agrees):
    def fn(x):
        spaced = x.new_empty_strided(x.shape, (20, 3)).fill_(2).add_(x)
        filled, summed = x.clone().masked_fill_(x > 0, 1), x.clone().cumsum_(1)
        return spaced, filled, summed, summed.as_strided((5,), (3,)) + 0

    agrees(fn, (torch.randn(6, 5).t().requires_grad_(),))


def test_a_dropout_that_is_off_returns_its_input(agrees):
    agrees(lambda x: F.dropout(x, training=False).add_(1), (torch.randn(3),))
    agrees(lambda x: torch.dropout(x, 0.5, train=False).add_(1), (torch.randn(3),))


def test_arithmetic_that_changes_nothing_still_gives_new_memory(agrees):
    agrees(lambda x: (x + 0, x / 1, x.clone(), x * torch.ones(()), torch.cat([x]), x**1, x + 0), (torch.randn(3, 5),))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_empty_broadcast_tensor_can_be_updated(dynamic):
    def fn(x):
        wide = x.expand(3, 3, 0)
        rows = wide.slice_scatter(wide[::2] + 1, step=2)
        return rows, wide.select_scatter(x, 0, 1), wide.diagonal_scatter(x.t())

    x = torch.empty(3, 0)
    torch.testing.assert_close(torch.compile(fn, backend="castiron", dynamic=dynamic, fullgraph=True)(x), fn(x))


def test_updating_a_broadcast_tensor_changes_only_the_rows_named(agrees):
    def fn(row, at, new):
        wide = row.expand(5, -1)
        return (
            wide.index_copy(0, at, new),
            wide.index_put((at,), new, accumulate=True),
            wide.select_scatter(new[0], 0, 2),
        )

    agrees(fn, (torch.randn(4), torch.tensor([3, 0]), torch.randn(2, 4)))


def test_lazy_conjugates_and_complex_views(agrees):
    def fn(z, x):
        w = z.conj() * torch.complex(x, -x) / (z + 2j)
        return w, w.imag, w[1:].conj(), torch.cat([w, z]).sum(0).abs(), torch.polar(x.abs(), x).sqrt().t()

    agrees(fn, (torch.randn(3, 4, dtype=torch.complex64, requires_grad=True), torch.randn(3, 4)))


def test_a_dtype_that_castiron_lacks_passes_through(agrees):
    def fn(x):
        narrow = x.to(torch.float8_e5m2fnuz)
        return narrow.t()[1:].float(), narrow.view(torch.uint8) + 1

    agrees(fn, (torch.randn(3, 4),), fallbacks=["_to_copy"])


def test_as_strided_counts_from_the_start_of_the_memory_on_every_call(agrees):
    memory = torch.arange(20.0)
    agrees(lambda x: x.as_strided((2, 2), (1, 2), 3) + 0, (memory[2:12],), (memory[:10],), (memory[3:13],))


@pytest.mark.parametrize("device", ["cpu"])  # on a GPU, eager's members race with each other
def test_a_foreach_operator_sees_its_own_earlier_writes(agrees):
    def fn(x, y):
        torch._foreach_add_([x, x], [y, y], alpha=2)
        torch._foreach_mul_([x, y], [y, x])
        return x + y

    agrees(fn, (torch.randn(4), torch.randn(4)))


def test_views_of_complex_numbers_at_places_that_come_from_data(agrees):
    def fn(z, places):
        start, end = places.tolist()
        parts = z.tensor_split(places if places.is_cpu else [start, end])  # eager takes no indices on a GPU
        return z[start:], z[..., start:end] * 2, z.select(-1, end), z.narrow(0, start, 2), *parts

    z = torch.randn(6, 5, dtype=torch.complex64)
    agrees(fn, (z, torch.tensor([1, 3])), (z, torch.tensor([2, 4])))


def test_views_of_complex_numbers_with_sizes_that_vary(agrees):
    def fn(z):
        part = z[: len(z) - 1]
        return part, part.mH, z[:1].squeeze()

    z = torch.randn(5, 3, dtype=torch.complex64)
    agrees(fn, (z,), dynamic=True)
    agrees(fn, (z.conj(),), dynamic=True)
