"""Results that are views of arguments, and arguments that share memory. AOTAutograd alone gets these wrong."""

from contextlib import nullcontext

import pytest
import torch

from castiron.compat.workarounds import Workaround, release
from castiron.selfcheck.compiling import Reversed, detach_and_write, write_one, write_without_gradient

PICKS = {"size": lambda x, _: x[1 : len(x) - 1], "data": lambda x, place: x[place.item()]}


def observe(fn, arguments, dtype, gradient):
    """The results with where they lie, the memory afterwards, and the gradient."""
    torch.manual_seed(0)
    leaf = torch.randn(6, 8, dtype=dtype, requires_grad=gradient)
    memory = leaf * 1
    results = fn(*arguments(memory))
    roots = [x for x in results if x.requires_grad]
    gradients = torch.autograd.grad(roots, leaf, [x.detach() for x in roots]) if roots else ()
    shared = [x for x in results if x.untyped_storage().data_ptr() == memory.data_ptr()]
    return results, [(x.stride(), x.storage_offset(), x.requires_grad) for x in shared], memory, gradients


def check(fn, arguments, dtype=torch.float32, gradient=False, dynamic=True, strict=True):
    for _ in ("cold", "from the cache"):
        torch.compiler.reset()
        compiled = torch.compile(fn, backend="castiron", dynamic=dynamic, fullgraph=True, options={"strict": strict})
        torch.testing.assert_close(*(observe(each, arguments, dtype, gradient) for each in (compiled, fn)))


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("part", [lambda x: x[1:], lambda x: x[:, :4]], ids=["offset", "gaps"])
def test_a_view_of_a_slice_that_is_written(part, gradient):
    def fn(cache):
        cache[0] = 1
        filled = cache[: len(cache) - 1]
        return filled, filled.T, cache.mul_(2), filled.unbind(1)[1], cache[0].expand_as(cache + 1), cache + 1

    check(fn, lambda memory: [part(memory)], gradient=gradient)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("gradient", [False, True])
def test_a_copy_of_a_written_argument_with_gaps_stays_a_copy(gradient, dynamic):
    def fn(x):
        x.mul_(2)
        return x.flatten().neg_(), x.contiguous().add_(1), x * 3

    check(fn, lambda memory: [memory[:, :4]], gradient=gradient, dynamic=dynamic)


@pytest.mark.parametrize("gradient", [False, True])
def test_a_view_of_an_argument_that_overlaps_another(gradient):
    def fn(x, y):
        x.mul_(2)
        return x[1:3], y * 2

    check(fn, lambda memory: (memory[1:], memory[2:]), gradient=gradient, dynamic=False)


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
@pytest.mark.parametrize("gradient", [False, True])
def test_views_that_change_the_dtype_or_the_sign(pick, gradient):
    def of_complex(z, place):
        part = pick(z, place)
        return z * 3, part.conj(), part.conj().imag, part.view(torch.int64), torch.view_as_real(part)

    def of_real(x, place):
        part = pick(x, place)
        return x * 3, torch.view_as_complex(part.unflatten(-1, (-1, 2))).conj(), part.view(torch.uint8)

    for fn, dtype in ((of_complex, torch.complex64), (of_real, torch.float32)):
        check(fn, lambda memory: (memory, torch.tensor(3)), dtype, gradient)


def test_a_view_is_taken_in_the_grad_mode_of_its_line():
    def fn(x):
        with torch.no_grad():
            quiet = x[1:]
        return quiet, x[1:], x.detach()[0], x * 2

    x = torch.randn(3, 2, requires_grad=True)
    got = torch.compile(fn, backend="castiron", fullgraph=True)(x)
    assert [(y.requires_grad, y.grad_fn is None) for y in got] == [(y.requires_grad, y.grad_fn is None) for y in fn(x)]


def test_a_write_that_returns_its_operands_runs_once():
    check(lambda x: (*torch._foreach_add_([x], 1), x[0]), lambda memory: [memory])


def test_a_graph_that_only_takes_views():
    check(lambda x: (x[1:], x.t()), lambda memory: [memory], gradient=True)


@pytest.mark.filterwarnings("ignore:.*has a hook")  # PyTorch 2.11 gives no cause for it
def test_a_hook_on_a_returned_view():
    def fn(x):
        view = x[1:]
        view.register_hook(lambda gradient: gradient * 5)
        return view, view * 2

    check(fn, lambda memory: [memory], gradient=True, strict=False)


def transposed_in_place(x):
    return (x.mul_(2)[: len(x) - 1].t_(),)


def write_and_return_aliases(x, y):
    x.add_(1)
    whole = y * 2
    return whole, y * 3, whole[1]


def negative_view(z):
    y = z * 2
    return y[1:], y[: len(z) - 1].conj().imag


@pytest.mark.parametrize(
    ("fn", "arguments", "dtype", "gradient", "cause"),
    [
        (write_one, lambda x: (x[:, :4], x[2:]), torch.float32, True, "several slices of a matrix"),
        (write_one, lambda z: (z[1:], z.conj()), torch.complex64, False, "lazy conjugate that overlaps"),
        (write_without_gradient, lambda x: (x[1:], x[2:]), torch.float32, True, "under `no_grad`"),
        (detach_and_write, lambda x: (x, x * 1), torch.float32, True, "detached, written and returned"),
        (lambda x: (Reversed.apply(x)[1:],), lambda x: [x], torch.float32, True, "backward of its own"),
        (write_and_return_aliases, lambda x: (x[1:], x[2:]), torch.float32, True, "where arguments overlap"),
        (negative_view, lambda z: [z], torch.complex64, True, "dtype or the sign"),
    ],
)
def test_the_rest_is_left_to_pytorch(fn, arguments, dtype, gradient, cause):
    with pytest.warns(RuntimeWarning, match=cause):
        check(fn, arguments, dtype, gradient, strict=False)


def test_a_view_of_a_written_argument_that_is_transposed_in_place():
    cause = "argument that is written" if Workaround.VIEW_OF_WRITTEN.is_on else "not tracked"  # 2.15 on can't trace it
    with nullcontext() if release() == (2, 14) else pytest.warns(RuntimeWarning, match=cause):
        check(transposed_in_place, lambda x: [x[1:]], strict=release() == (2, 14))
