"""Corners of arithmetic in which an obvious shortcut gives another answer than eager's."""

import pytest
import torch
import torch.nn.functional as F


def test_floor_division_follows_the_exact_quotient(agrees):
    def fn(x, step, n, m):
        return x // step, -x % step, x.div(step, rounding_mode="trunc"), n // m, n % m, n.fmod(m)

    n, m = torch.arange(-9, 9), torch.tensor([[4], [-4], [1]])
    agrees(fn, (torch.arange(-8, 24) * 0.25, torch.tensor([[0.05], [-0.1], [0.0]]), n, m), tolerance=0)


def test_half_precision_rounds_where_eager_does(agrees):
    def fn(x, step):
        return x // step, x.div(step, rounding_mode="trunc"), x // 0.1, x + 0.1, 0.3 - x, x * 0.1

    agrees(fn, ((torch.arange(-40, 40) / 2).bfloat16(), torch.tensor([[0.05], [-0.4]]).bfloat16()), tolerance=0)


def test_rounding_to_more_digits_than_a_float_has(agrees):
    x = torch.tensor([0.0, 1.2345, -3e10, 1e-30, torch.inf], dtype=torch.float64)
    agrees(lambda x: [x.round(decimals=digits) for digits in (308, 309, -400)], (x,), tolerance=0)


def test_logspace_rounds_its_exponents_in_half_precision():
    def fn():
        return torch.logspace(4.3, -1.1, 7, dtype=torch.bfloat16)

    torch.testing.assert_close(torch.compile(fn, backend="castiron")(), fn(), rtol=0, atol=0)


def test_narrow_integers_wrap_in_their_own_width(agrees, device):
    def fn(x, a):
        products = (a @ a.mT) // 5 if device == "cpu" else a  # eager has no integer product on a GPU
        return torch.stack([-x, x * x, x + 200]).sum(), (x - 7).float().mean(), a**3, a.abs() >> 1, products

    agrees(fn, (torch.arange(0, 255, 7, dtype=torch.uint8), torch.randint(-128, 128, (2, 3, 6), dtype=torch.int8)))


def test_arg_reductions_take_nan_first_and_then_the_lowest_index(agrees):
    def fn(x):
        return x.argmax(1), x.argmin(0), x.max(0), x.min(1), x.argmin(), x.amin(1), x.nan_to_num().long().argmax(1)

    x = torch.randint(3, (7, 45)).float()
    x[1, 44] = x[2, 0] = x[2, 9] = x[5, 17] = torch.nan
    x[5, 2] = torch.inf
    agrees(fn, (x,))


def test_the_sign_of_zero_is_eagers(agrees):
    def fn(x):
        zeros = x.ceil(), x.ceil() + 0.0, x.ceil() - 0.0, 0.0 - x.ceil(), x * 0, x.ceil() + torch.zeros_like(x), x // 9
        sums = x.ceil()[None].sum(0), x.ceil()[0].sum(), x.ceil()[None].cumsum(0), F.avg_pool1d(x.ceil()[None], 2)
        return [1 / zero for zero in (*zeros, *sums)]

    agrees(fn, (torch.linspace(-0.9, 0.9, 19),))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions_over_nothing(agrees):
    agrees(
        lambda x: (x.mean(1), torch.var_mean(x, 1), x.std(), x.sum(1), x.prod(), x.all(1), x.logsumexp(1)),
        (torch.ones(3, 0),),
    )


def test_a_small_spread_survives_a_large_mean(agrees):
    x = torch.randint(-4, 5, (16, 128)) / 2 + 8192
    agrees(
        lambda x: (x.std(1), x.var(0), F.layer_norm(x, [128]), F.batch_norm(x, None, None, training=True)),
        (x,),
        tolerance=2e-3,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_values_have_no_spread(dtype):
    compiled = torch.compile(lambda x: (x.var(1), F.layer_norm(x, [300]), F.group_norm(x, 1)), backend="castiron")
    for result in compiled(torch.tensor([[1000.1], [1e8 + 8], [-3.3e17]], dtype=dtype).repeat(1, 300)):
        assert not result.any()


def test_a_deviation_survives_squares_that_float32_cannot_hold():
    x = torch.randn(3, 500) * torch.tensor([[1e18], [1e30], [1e-25]])
    compiled = torch.compile(lambda x: (x.std(1), x[0].var()), backend="castiron")
    torch.testing.assert_close(compiled(x), (x.std(1), x[0].var()), rtol=1e-6, atol=0)


@pytest.mark.parametrize("width", [1, 300, 1 << 13, 1 << 20])
def test_a_variance_is_exact_whatever_value_comes_first(width):
    x = torch.full((6, width), 0.1)
    x[:, 0] = torch.tensor([0.1, 1e3 / 3, -1e15, 0.1 + 1e-8, torch.inf, torch.nan])
    variance, mean = torch.compile(lambda x: torch.var_mean(x, 1, correction=0), backend="castiron", dynamic=False)(x)
    exact = x.double().mean(1, keepdim=True)
    close = {"rtol": 2e-7, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(mean, exact[:, 0].float(), **close)
    torch.testing.assert_close(variance, (x - exact).square().mean(1).float(), **close)


def test_ldexp_survives_a_power_that_overflows():
    x, n = torch.tensor([2.0**-149, 3 * 2.0**120, 0, 1, -5]), torch.tensor([276, -260, 9999, 9999, 3])
    compiled = torch.compile(lambda x, n: torch.ldexp(x, n), backend="castiron")
    assert compiled(x, n).tolist() == [2.0**127, 3 * 2.0**-140, 0, torch.inf, -40]


def test_an_integer_has_no_negative_power():
    with pytest.raises(RuntimeError, match="negative integer powers"):
        torch.compile(lambda n: n**-1, backend="castiron")(torch.tensor([1, 2]))


def test_every_written_cast_rounds(agrees):
    def fn(x):
        return x - x.half().float(), x - x.bfloat16().float(), (x.bfloat16() * 3 + 1).float(), x.bfloat16() == 0.1

    agrees(fn, (torch.tensor([0.1, 1 / 3, 1e5, -7e4, 1001.3, 1e-8]),), tolerance=0)


def test_a_term_scaled_by_a_zero_beta_is_never_read(agrees):
    def fn(junk, a, b):
        return torch.addmm(junk, a, b, beta=0), torch.addmv(junk, b.t(), a[0], beta=0, alpha=2), junk * 0

    agrees(fn, (torch.tensor([torch.nan, torch.inf, 1.0]), torch.randn(4, 5), torch.randn(5, 3)))


def test_a_product_scaled_by_a_zero_alpha_is_never_computed():
    def fn(bias, a):
        return torch.addmm(bias, a, a, beta=2, alpha=0) + torch.addbmm(bias, a[None], a[None], alpha=0)

    compiled = torch.compile(fn, backend="castiron")
    assert compiled(torch.ones(2), torch.full((2, 2), torch.nan)).tolist() == [[3, 3], [3, 3]]


def test_a_softmax_over_queries_is_not_attention(agrees):
    agrees(lambda q, k, v: (q @ k.mT * 0.25).softmax(2) @ v, tuple(torch.randn(3, 1, 2, 6, 16)))


def test_attention_weights_that_are_rounded_on_purpose_stay_rounded(agrees):
    q, k = torch.randint(-1, 2, (2, 2, 40, 16)).float()
    agrees(lambda q, k, v: (q @ k.mT).softmax(-1).bfloat16().float() @ v, (q, k, torch.randn(2, 40, 16)))


def test_pooling_windows_that_hang_over_the_edge(agrees):
    def fn(x):
        return (
            F.avg_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            *F.max_pool2d(x.round(), 3, 2, 1, dilation=(1, 2), ceil_mode=True, return_indices=True),
            F.adaptive_avg_pool2d(x, (3, 11)),
        )

    agrees(fn, (torch.randn(2, 2, 8, 9, requires_grad=True),))


def test_a_negative_pad_crops(agrees):
    def fn(x, weight):
        return F.pad(x.tanh(), (-2, 1, 1, -3), value=2.0).flatten(1) @ weight, F.pad(x, (2, -1), "reflect")

    agrees(fn, (torch.randn(2, 5, 6, requires_grad=True), torch.randn(15, 4)))


def test_foreach_operators_need_no_fallback(agrees):
    def fn(xs, ys):
        torch._foreach_lerp_(xs, ys, 0.25)
        torch._foreach_addcdiv_(xs, ys, torch._foreach_exp(ys), [0.5, 2.0])
        return torch._foreach_norm(xs), torch._foreach_pow(ys, 2.0), torch._foreach_maximum(xs, 0.0)

    agrees(fn, tuple([torch.randn(5), torch.randn(3, 4).t()] for _ in range(2)))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, weight: F.layer_norm(x, [32], weight, weight),
        lambda x, weight: F.group_norm(x, 2, weight, weight),
        lambda x, weight: F.batch_norm(x, torch.zeros(32), torch.ones(32), weight, weight, training=True),
    ],
    ids=["layer", "group", "batch"],
)
def test_a_norm_with_float32_weights_keeps_float32_statistics(norm):
    x, weight = (torch.randn(24, 32) + 100).bfloat16(), torch.randn(32, requires_grad=True)
    seed = torch.randn(24, 32).bfloat16()
    (got,) = torch.autograd.grad(torch.compile(norm, backend="castiron")(x, weight), weight, seed)
    (want,) = torch.autograd.grad(norm(x.float(), weight), weight, seed.float())
    assert (got - want).norm() < 0.01 * want.norm()


def test_a_power_rounds_its_number_in_half_precision(agrees):
    agrees(lambda x: (1.01**x, x**7.03), (torch.tensor([30.0, 100, 1000]).bfloat16(),), tolerance=1e-2)


def test_the_norm_of_one_element_never_overflows(agrees):
    agrees(lambda x: (x.norm(dim=1), x.norm(p=3, dim=1)), (torch.tensor([[-1e30], [2]]),))


def test_an_integer_written_into_complex_numbers_is_real():
    def fn(z, n):
        return z.slice_scatter(n[None], 0, 0, 1), z.select_scatter(n > 0, 0, 1), z.diagonal_scatter(n)

    compiled, args = torch.compile(fn, backend="castiron"), (torch.randn(3, 3, dtype=torch.cfloat), torch.arange(3))
    torch.testing.assert_close(compiled(*args), fn(*args))


def test_a_complex_function_that_overflows_stays_on_its_axis():
    compiled = torch.compile(lambda z: torch.view_as_real(torch.cat([z.sin(), z.cos()])), backend="castiron")
    assert compiled(torch.tensor([200j])).tolist() == [[0, torch.inf], [torch.inf, 0]]


def test_antialiasing_with_a_factor_that_keeps_a_size(agrees):
    def fn(x):
        return F.interpolate(x, scale_factor=(1.1, 0.5), mode="bicubic", antialias=True)

    agrees(fn, (torch.randn(1, 2, 6, 8, requires_grad=True),))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_histogram_of_equal_values_or_of_none():
    compiled = torch.compile(lambda x: x[x > 0].histc(3), backend="castiron", fullgraph=True)
    assert [compiled(torch.full([4], x)).tolist() for x in (2.0, 1e10, -1.0)] == [[0, 4, 0], [0, 4, 0], [0, 0, 0]]


def test_arithmetic_on_python_numbers_is_pythons():
    def fn(x, n, m):
        return x + n**m, x + round(n / m, 1), x + int((n & 3) / 2) + n // (m - 5)

    compiled, x = torch.compile(fn, backend="castiron", dynamic=True, fullgraph=True), torch.zeros(2, dtype=torch.int64)
    for numbers in ((7, 2), (3, 35), (3, 20)):
        torch.testing.assert_close(compiled(x, *numbers), fn(x, *numbers), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, 3, 5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_padding_of_a_list_of_labels_is_no_label(agrees, dynamic):
    x, labels = torch.randn(3, 4, requires_grad=True), torch.tensor([[1, 1, -1, 2], [-1, 0, 0, 0], [3, 0, 2, -1]])
    agrees(lambda x, labels: F.multilabel_margin_loss(x, labels, reduction="none"), (x, labels), dynamic=dynamic)


def test_losses_of_mixed_precision_have_eagers_dtypes(agrees):
    def fn(x, y, weight):
        weighted = F.binary_cross_entropy(x.sigmoid(), y, weight), F.binary_cross_entropy_with_logits(x, y, weight)
        return weighted, F.huber_loss(x, y.half(), reduction="none"), F.soft_margin_loss(x, y.float())

    agrees(fn, (torch.randn(4, 6).bfloat16(), torch.rand(4, 6).bfloat16(), torch.rand(6)), tolerance=2e-2)


def test_a_bag_keeps_a_nan_only_from_its_first_row(agrees):
    def fn(table, ids):
        return [F.embedding_bag(ids, table, mode="max", padding_idx=padding) for padding in (None, 0)]

    table = torch.tensor([[1.0, -torch.inf], [torch.nan, torch.nan], [2.0, -torch.inf]], requires_grad=True)
    agrees(fn, (table, torch.tensor([[0, 1, 2], [1, 0, 2], [2, 0, 1]])))


@pytest.mark.parametrize("device", ["cpu"])
def test_nan_and_infinity_beside_nothing_to_add(agrees):
    def fn(x, empty):
        return torch.cdist(x, x, p=0), torch.pdist(x, p=0), torch.addmm(x, empty, empty.T, alpha=torch.inf)

    agrees(fn, (torch.tensor([[torch.nan, 1], [0, 0]]), torch.ones(2, 0)))


@pytest.mark.parametrize("device", ["cpu"])
def test_complex_functions_overflow_no_sooner_than_their_results(agrees):
    def fn(high, wide, huge):
        return [torch.view_as_real(z) for z in (high.exp(), wide.sin(), wide.cos(), huge.log(), huge.sqrt())]

    agrees(fn, tuple(torch.tensor([z, -z, 1 + 2j]) for z in (89 + 1j, 1 + 89.6j, 3e38 + 3e38j)))


@torch._dynamo.config.patch(capture_scalar_outputs=True)
@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")
@pytest.mark.parametrize(
    ("fn", "x", "cause"),
    [
        (lambda x: x.item(), torch.tensor(2**63 + 5, dtype=torch.uint64), "63 bits"),
        (lambda x: torch.quantize_per_tensor(x.t(), 0.05, 3, torch.qint8).dequantize(), torch.rand(6, 5), "quantized"),
    ],
)
def test_what_castiron_cannot_hold_is_left_to_pytorch(fn, x, cause):
    if cause == "quantized" and torch.__version__ < "2.12":
        pytest.skip("Dynamo breaks the graph there")
    with pytest.warns(RuntimeWarning, match=cause):
        torch.testing.assert_close(torch.compile(fn, backend="castiron", fullgraph=True)(x), fn(x), rtol=0, atol=0)


def test_a_python_integer_never_wraps():
    fn = torch.compile(lambda x, n: x * (n * n % 7), backend="castiron", dynamic=True)
    assert fn(torch.ones(1), 3).item() == 2
    with pytest.raises(RuntimeError, match="64 bits"):
        fn(torch.ones(1), 2**40)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.t(), lambda x: x[:, :5]], ids=["dense", "turned", "gaps"])
def test_the_gradient_of_a_fill_in_place_counts_every_index(agrees, part):
    x, at = torch.randn(6, 8, requires_grad=True), torch.tensor([3, 1, 3])
    agrees(lambda x, at: part(x * 1).index_fill_(1, at, x.sum()) * 2, (x, at))
