"""Users' operators, their Triton kernels, and the lowerings that they register."""

import pytest
import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing import assert_close

import castiron

calls = []


def compiled(fn, dynamic=None):
    return torch.compile(fn, backend="castiron", fullgraph=True, dynamic=dynamic, options={"strict": True})


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


@torch.library.custom_op("jit_tests::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    calls.append(x.stride())
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("jit_tests::accumulate", mutates_args=["totals"])
def accumulate(totals: list[Tensor], x: Tensor, times: int = 1) -> Tensor:
    calls.append(totals[0].data_ptr())
    for total in totals:
        total.add_(x, alpha=times)
    return totals[0].sum()


accumulate.register_fake(lambda totals, x, times=1: x.new_empty(()))


def test_custom_operator_gets_eagers_strides_and_has_a_gradient(device):
    x = torch.randn(3, 5, device=device, requires_grad=True)
    y = compiled(lambda x: cube(x.t() + 1) * 2)(x)
    assert calls == [(1, 5)]
    assert_close(torch.autograd.grad(y.sum(), x)[0], 6 * (x + 1) ** 2)


@pytest.mark.parametrize("version_2", [True, False])
def test_an_input_is_written_in_place(device, version_2):
    total, x = torch.zeros(8, device=device), torch.ones(8, device=device)
    with torch._inductor.config.patch(enable_auto_functionalized_v2=version_2):
        assert compiled(lambda total, x: accumulate([total], x * 2) + 1)(total, x).item() == 17
    assert calls == [total.data_ptr()] and total.tolist() == [2] * 8


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_are_written_and_old_values_survive(device, dynamic):
    def fn(grid, x):
        before, scratch = grid.t() * 1, grid + 1
        first = accumulate([grid[1], grid[:, 2], scratch[0]], x, times=3)
        return before + scratch, first, accumulate([scratch[1:]], grid[0])

    a, x = torch.randn(5, 4, device=device), torch.randn(4, device=device)
    b = a.clone()
    assert_close((compiled(fn, dynamic)(a[1:], x), a), (fn(b[1:], x), b))


def test_operators_with_effects_keep_their_order():
    @torch.library.custom_op("jit_tests::note", mutates_args=())
    def note(x: Tensor) -> None:
        calls.append(x.item())

    note.register_fake(lambda x: None)
    note.register_effect(torch._library.effects.EffectType.ORDERED)

    def fn(x):
        note(x + 1)
        note(x)
        note(x)
        return x * 2

    assert compiled(fn)(torch.tensor(4)).item() == 8 and calls == [5, 4, 4]


def scaled_op(name):
    @torch.library.custom_op(f"jit_tests::{name}", mutates_args=())
    def op(x: Tensor, by: float) -> Tensor:
        calls.append(by)
        return x * by

    op.register_fake(lambda x, by: torch.empty_like(x))
    return op


def test_a_registered_lowering_fuses_or_declines(device):
    op = scaled_op("scaled")
    castiron.register_lowering(op)(lambda x, by: x * by if by > 0 else NotImplemented)
    x = torch.randn(16, device=device)
    assert castiron.explain(lambda x: op(x.sin(), 2.0).cos(), x).launches == 1
    assert_close(compiled(lambda x: op(op(x, 2.0), -3.0))(x), x * -6)
    assert calls == [-3.0]


def test_a_registered_lowering_may_write(device):
    @torch.library.custom_op("jit_tests::double_", mutates_args=["x"])
    def double_(x: Tensor) -> None:
        calls.append(x.mul_(2))

    @castiron.register_lowering("jit_tests::double_")
    def _(x):
        x.mul_(2)

    def fn(x):
        double_(x[1:])
        return x + 1

    x = torch.ones(3, device=device)
    assert compiled(fn)(x).tolist() == [2, 3, 3] and x.tolist() == [1, 2, 2] and not calls


@pytest.mark.parametrize(
    ("name", "lowering", "message"),
    [
        ("broadcasts", lambda x, by: x[:1] * by, r"gives \['torch.float32\[1\]"),
        ("widens", lambda x, by: x.double() * by, "gives .*float64"),
        ("raises", lambda x, by: x.no_such_method(), "failed for .*no_such_method"),
        ("loops", lambda x, by: torch.ops.jit_tests.loops(x, by), "calls jit_tests.loops"),
    ],
)
def test_a_wrong_lowering_is_an_error(name, lowering, message):
    op = scaled_op(name)
    castiron.register_lowering(op, lowering)
    with pytest.raises(BackendCompilerFailed, match=f"The lowering of jit_tests.{name}.default {message}"):
        compiled(lambda x: op(x, 2.0))(torch.ones(4))


def test_only_custom_operators_take_lowerings():
    with pytest.raises(ValueError, match="PyTorch's own"):
        castiron.register_lowering(torch.ops.aten.add)
    with pytest.raises(ValueError, match="no operator"):
        castiron.register_lowering("jit_tests::missing")
    with pytest.raises(TypeError, match="custom operator"):
        castiron.register_lowering(torch.add)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_users_triton_kernel(dynamic):
    from helpers.users_kernels import add_into

    def fn(total, x):
        fresh = torch.zeros_like(x)
        for target in (fresh, total):
            add_into[((x.numel() + 127) // 128,)](target, x.sin(), x.numel(), BLOCK=128)
        return fresh * 2

    x = torch.randn(1000, device="cuda")
    total = torch.ones_like(x)
    assert_close((compiled(fn, dynamic)(total, x), total), (x.sin() * 2, x.sin() + 1))


ROOM = torch.zeros(4)


@torch.library.custom_op("castiron_tests::into_its_own_room", mutates_args=())
def into_its_own_room(x: torch.Tensor) -> torch.Tensor:
    return ROOM.copy_(x)


into_its_own_room.register_fake(torch.empty_like)


def test_a_clone_saves_a_result_that_the_operator_will_overwrite():
    def fn(x):
        first, second = into_its_own_room(x).clone(), into_its_own_room(x * 2)[:3].clone()
        third = into_its_own_room(x * 3).clone()
        third[0] = 7
        return first[:3] + second, third

    found = torch.compile(fn, backend="castiron")(torch.ones(4))
    assert ROOM.tolist() == [3] * 4 and [x.tolist() for x in found] == [[3, 3, 3], [7, 3, 3, 3]]
