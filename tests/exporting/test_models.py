"""What a model may do, through castiron.export and castiron.load."""

import contextlib
import gc
import itertools
import os
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import castiron
from castiron.exporting import tables
from helpers.exporting_cases import HERE, export_mlp, exported, mlp, module, tagger_inputs


def test_a_small_model_gives_a_small_library_with_no_trace_of_this_machine(tmp_path):
    model = mlp()
    folder = export_mlp(model, tmp_path / "out")
    run = castiron.load(folder)
    for batch in (1, 2, 1024):
        x = torch.randn(batch, 10)
        assert_close(run(x), model(x))
        assert_close(run(input=x.T.contiguous().T), model(x))
        assert isinstance(result := run(x.numpy()), np.ndarray) and np.array_equal(result, run(x))
    assert (folder / "libmodel.so").stat().st_size < 200_000
    for file in filter(os.path.isfile, folder.rglob("*")):
        assert not any(os.fsencode(path) in file.read_bytes() for path in (tmp_path, os.path.dirname(__file__)))


def test_bad_input_is_an_error_that_names_the_cause(tagger):
    model, run = tagger[0], castiron.load(tagger[1])
    ids, mask = tagger_inputs()
    for error, words, arguments in (
        (ValueError, "'mask' must have the dtype bool, and has float32", (ids, mask.float())),
        (ValueError, "'ids' must have the dtype int64", (ids.numpy().astype(">i8"), mask)),
        (ValueError, "'ids' must have rank 2, and has rank 1", (ids[0], mask)),
        (ValueError, r"\[2, 65\], and the size of its dimension 1 must be from 1 to 64", tagger_inputs(2, 65)),
        (ValueError, "dimension 0 must be at least 1", tagger_inputs(0, 3)),
        (ValueError, r"must satisfy mask.shape\[1\] == ids.shape\[1\]", (ids, mask[:, :3])),
        (ValueError, "must be on the CPU", (ids.to("meta"), mask)),
        (IndexError, r"exporting_cases.py:\d+", (ids + 50, mask)),
        (IndexError, "exporting_cases.py", (ids - 50, mask)),
        (TypeError, "'mask' is missing", (ids,)),
        (TypeError, "must be a tensor", (ids, None)),
        (TypeError, r"takes \(ids, mask\)", (ids, mask, mask)),
    ):
        with pytest.raises(error, match=words):
            run(*arguments)
        assert_close(run(ids, mask), model(ids, mask), atol=1e-4, rtol=1e-4)


def test_threads_share_a_model(tagger):
    model, run = tagger[0], castiron.load(tagger[1], threads=3)
    cases = [tagger_inputs(batch, 64) for batch in range(1, 120, 3)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, results in zip(cases, pool.map(lambda inputs: run(*inputs), cases), strict=True):
            assert_close(results, model(*inputs), atol=1e-4, rtol=1e-4)


def test_threads_export_at_once_and_take_a_collection_of_shapes(tmp_path):
    def work(slope):
        x, sizes = torch.ones(3, 4).T, torch.export.ShapesCollection()
        sizes[x] = {0: Dim.DYNAMIC}
        return exported(tmp_path / str(slope), nn.LeakyReLU(slope), (x,), sizes)(-torch.ones(7, 3)).sum().item()

    usual = gc.get_threshold()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (1.0, 2.0))) == [-21, -42]
    assert gc.get_threshold() == usual


def test_nested_keyword_written_and_integer_arguments(tmp_path):
    pair = namedtuple("Pair", "total size")

    def forward(self, x, batch, count, *, gain=1.0, extra=None):
        batch["seen"].mul_(2)
        y = (x + batch["parts"][1] + self.table.T) * count * gain
        return {"y": y.T, "same": x, "more": [None, 3, pair(y.sum().item(), x.shape[0])], "half": extra.bfloat16()}

    def arguments(rows):
        return torch.randn(rows, 4), {"seen": torch.ones(3), "parts": [torch.ones(1), torch.randn(4)]}, rows + 2

    model, extra = module(forward, table=torch.randn(4, 2).T.clone()[:1].T), torch.randn(3)
    sizes = ({0: Dim.DYNAMIC}, {"seen": None, "parts": [None, None]}, Dim.DYNAMIC, None, None)
    run = exported(tmp_path, model, arguments(3), sizes, kwargs={"gain": 2.0, "extra": extra})
    x, batch, count = arguments(5)
    results = run(x, batch, count, extra=extra)
    assert batch["seen"].tolist() == [2, 2, 2] and results.more[2].size == 5
    assert_close(dict(results), model(x, batch, count, gain=2.0, extra=extra), atol=1e-4, rtol=1e-4)
    names = [[port["name"] for port in run.manifest["entries"][0][side]] for side in ("inputs", "outputs")]
    assert names[0] == ["x", "batch.seen", "batch.parts.0", "batch.parts.1", "count", "extra"]
    assert names[1] == ["y", "same", "more.2.total", "more.2.size", "half"]
    with pytest.raises(ValueError, match="'gain' was fixed at 2.0"):
        run(x, batch, count, gain=3.0, extra=extra)
    with pytest.raises(TypeError, match="'count' must be an integer, and is float"):
        run(x, batch, 2.5, extra=extra)
    with pytest.raises(ValueError, match="may not share memory with input 'extra'"):
        run(x, batch, count, extra=batch["seen"])


def test_what_tracing_assumed_about_sizes_is_checked(tmp_path):
    def forward(self, x, y, z, w):
        return x[:2] + 1, y * 2 if y.shape[0] % 3 == 1 else y, z + w.sum()

    sizes = ({0: Dim.AUTO}, {0: Dim.AUTO}, {0: 2 * Dim("half", min=1)}, [Dim("two", min=2)])
    run = exported(tmp_path, module(forward), [*map(torch.ones, (5, 4, 6, 3))], sizes)
    assert [x.tolist() for x in run(*map(torch.ones, (3, 1, 2, 2)))] == [[2, 2], [2], [3, 3]]
    for sizes, words in (
        ((1, 4, 6, 2), "'x'.*at least 2"),
        ((3, 5, 6, 2), r"y.shape\[0\] % 3 == 1"),
        ((3, 4, 5, 2), "z.shape"),
        ((3, 4, 6, 1), "'w'.*at least 2"),
    ):
        with pytest.raises(ValueError, match=words):
            run(*map(torch.ones, sizes))


def test_what_tracing_assumed_with_floats_is_checked_with_pythons_rounding(tmp_path, device):
    def forward(self, x, y):
        return self.total.add_(x[: int(x.shape[0] * 0.7)].sum()) * 1, y * 2 if y.shape[0] / x.shape[0] > 0.5 else y

    model = module(forward, total=torch.tensor(0.0))
    run = exported(tmp_path, model, (torch.ones(89), torch.ones(4)), ({0: Dim.AUTO}, {0: Dim.AUTO}), device)
    for sizes, words in (((91, 4), "== 62"), ((90, 46), r"y.shape\[0\] / x.shape\[0\] <= 0.5")):
        with pytest.raises(ValueError, match=f"must satisfy .*{words}"):
            run(*map(torch.ones, sizes))
    total, y = run(torch.ones(90), torch.ones(45))  # 90 * 0.7 is a little less than 63
    assert total == 62 and y.tolist() == [1] * 45


def test_control_flow_and_sizes_that_come_from_data(tmp_path, device):
    def forward(self, x, limit):
        y = torch.cond(x.sum() > 0, lambda x: x * self.gain, lambda x: x - 1, (x,))
        _, y = torch.while_loop(lambda n, y: n < limit, lambda n, y: (n + 1, y + 1), (torch.zeros_like(limit), y))
        return y[y > 2]

    model = module(forward, gain=torch.tensor(3.0))
    run = exported(tmp_path, model, (torch.ones(4), torch.tensor(2)), ({0: Dim.DYNAMIC}, None), device)
    assert run(torch.tensor([1.0, -1, 2]), torch.tensor(4)).tolist() == [7, 10]
    assert run(torch.tensor([1.0, -9]), torch.tensor(3)).tolist() == [3]
    assert run(torch.tensor([-1.0]), torch.tensor(0)).tolist() == []
    save_file({"gain": torch.tensor(5.0)}, tmp_path / "other.safetensors")
    run.swap_weights(tmp_path / "other.safetensors")
    assert run(torch.tensor([1.0, 2]), torch.tensor(1)).tolist() == [6, 11]


def test_a_batch_of_one_passes_through_batch_norm(tmp_path, device):
    model, x = nn.BatchNorm2d(3).eval().to(device), torch.randn(2, 3, 4, 4, device=device)
    assert_close(exported(tmp_path, model, (x,), ({0: Dim("batch", max=9)},), device)(x[:1]), model(x[:1]))


def test_composite_operators_export_wherever_torch_compile_takes_them(tmp_path):
    """Taking these apart needs guards on sizes, a write in place, or a choice against a vendor's kernel."""

    def forward(self, x):
        pooled = nn.functional.adaptive_avg_pool2d(self.convolve(x), 1)
        return self.recur(pooled.flatten(1).unflatten(1, (2, 2)).transpose(0, 1))[0]

    model = module(forward)
    model.convolve, model.recur = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), nn.LSTM(2, 3)
    run = exported(tmp_path, model, (torch.ones(2, 3, 6, 6),), ({0: Dim.AUTO, 2: Dim.AUTO},))
    for x in (torch.randn(2, 3, 5, 6), torch.randn(17, 3, 9, 6)):
        assert_close(run(x), model(x))


def test_entry_points_share_weights_and_state(tmp_path, device):
    def put(self, x, at):
        self.count.add_(1)
        self.cache[at] = x * self.gain
        return self.count.clone()

    def total(self):
        return self.cache.sum(0) * self.gain

    tensors = {"gain": torch.tensor([2.0, 3.0]), "count": torch.tensor(10)}
    models, cache = {"put": module(put, **tensors), "total": module(total, **tensors)}, torch.zeros(8, 2)
    for model in models.values():
        model.register_buffer("cache", cache, persistent=False)
    examples = {"put": (torch.ones(1, 2), torch.tensor([1])), "total": ()}
    programs = {name: torch.export.export(model, examples[name]) for name, model in models.items()}
    run = exported(tmp_path, programs, None, target=device, embed_weights=True, name="store")
    other = castiron.load(tmp_path / "out")
    assert [run(torch.ones(1, 2), torch.tensor([at])).item() for at in (0, 5, 5)] == [11, 12, 13]
    assert run.entries["total"]().tolist() == [8, 18] and other.entries["total"]().tolist() == [0, 0]
    run.reset()
    assert run.entries["total"]().tolist() == [0, 0] and run(*examples["put"]).item() == 11
    assert not list((tmp_path / "out").glob("*.safetensors"))


@torch.library.custom_op("exporting_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


def test_an_operator_that_needs_pytorch_is_named_before_any_compiling(tmp_path, monkeypatch):
    def forward(self, x):
        return opaque(x.sin())

    monkeypatch.setenv("CC", "false")
    with pytest.raises(castiron.FallbackError, match=r"exporting_tests.opaque.* at .*test_models.py:\d+"):
        castiron.export(module(forward), (torch.ones(3),), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"target": "gpu"}, "target must be"),
        ({"platform": "mac"}, "platform must be"),
        ({"archs": "x86-64-v3"}, "archs must be a list"),
        ({"archs": ["sm_90"]}, "no CPU architecture"),
        ({"archs": ["x86-64", "armv8-a"]}, "both x86-64 and Arm"),
        ({"name": "a b"}, "letters, digits"),
        ({"name": "features"}, "C already has"),
    ],
)
def test_bad_settings(tmp_path, settings, words):
    with pytest.raises(ValueError, match=words):
        export_mlp(mlp(), tmp_path / "out", **settings)


def test_fixed_integers_numpy_scalars_and_examples_that_share_memory(tmp_path, recwarn):
    def forward(self, x, y, shift, count):
        return (x.add_(shift) + y * count).topk(2)

    both = torch.zeros(6)
    model = torch.compile(module(forward), backend="castiron")
    run = exported(tmp_path, model, (both[:3], both[1:4], torch.tensor(1.0), 3))
    best = run(np.float32([1, 5, 2]), np.float32([2, 0, 0]), np.float32(10), np.int64(3))
    assert best.values.tolist() == [17, 15] and best.indices.tolist() == [0, 1]
    assert run.entries["forward"].inputs == ["x", "y", "shift"]
    assert not [warning for warning in recwarn if "castiron" in warning.filename]


def test_no_part_of_a_structure_is_dropped_in_silence(tmp_path):
    @dataclass
    class Batch:
        x: torch.Tensor
        bias: torch.Tensor | None = None

    torch.export.register_dataclass(Batch)
    x = torch.ones(2)
    run = exported(tmp_path, module(lambda self, batch: {"a": batch.x + 1, "b": batch.x + 2}), (Batch(x),))
    assert run(Batch(x))[1].tolist() == [3, 3]
    with pytest.raises(TypeError, match="bias"):
        run(Batch(x, x))
    with pytest.raises(castiron.CastironError, match="keys are str or int"):
        exported(tmp_path, module(lambda self, x: {(1, 2): x + 1, None: x}), (x,))


def add_to_total(self, x):
    return self.total.add_(x) * 1


def test_state_may_have_two_names(tmp_path):
    layer = module(add_to_total, total=torch.zeros(1))
    run = exported(tmp_path, nn.Sequential(layer, layer), (torch.ones(1),))
    assert [run(torch.ones(1)).item() for _ in range(2)] == [2, 6]


def test_a_saved_program_may_have_derived_sizes_and_state_with_two_names(tmp_path):
    def forward(self, x):
        return self.total.add_(x.view(-1, 2).sum(0)) + self.same

    model = module(forward, **dict.fromkeys(("total", "same"), torch.zeros(2)))
    program = torch.export.export(model, (torch.ones(6),), dynamic_shapes=({0: 2 * Dim("pairs", max=9)},))
    torch.export.save(program, tmp_path / "model.pt2")
    run = exported(tmp_path, torch.export.load(tmp_path / "model.pt2"), None)
    assert run(torch.ones(8)).tolist() == [8, 8]
    for size in (7, 20):
        with pytest.raises(ValueError, match="x"):
            run(torch.ones(size))


def test_a_lazily_conjugated_weight_is_conjugated_once(tmp_path):
    model = module(lambda self, x: (self.phase * x).imag, phase=torch.tensor([2j, 3j]).conj())
    assert exported(tmp_path, model, (torch.ones(2),))(torch.ones(2)).tolist() == [-2, -3]


def test_a_lazily_negated_weight_is_not_tied_to_the_plain_one(tmp_path):
    phase = torch.tensor([2j, 3j])
    model = module(lambda self: self.plain + 2 * self.negated, plain=phase.imag, negated=phase.conj().imag)
    assert exported(tmp_path, model, ())().tolist() == [-2, -3]


def test_runs_along_a_dimension_that_is_counted_from_the_end(tmp_path):
    model, x = module(lambda self, x: x.unique_consecutive(dim=-1) * 2), torch.tensor([[1, 1, 2], [3, 3, 3]])
    assert exported(tmp_path, model, (x,))(x).tolist() == [[2, 4], [6, 6]]


def test_an_example_that_is_one_row_of_a_wider_matrix(tmp_path):
    run = exported(tmp_path, nn.ReLU(), (torch.ones(4, 8)[:1, :3],), ([Dim.AUTO] * 2,))
    assert run(torch.tensor([[-1.0, 2]])).tolist() == [[0, 2]]


def test_sizes_that_may_each_be_one_may_not_both_be(tmp_path):
    model = module(lambda self, x: torch.cat([x[0], x[:, 0]])[1:].squeeze())
    run = exported(tmp_path, model, (torch.ones(5, 4),), ({0: Dim.AUTO, 1: Dim.AUTO},))
    with pytest.raises(ValueError, match="at least 2"):
        run(torch.ones(1, 1))


def test_aligned_corners_rule_out_a_result_of_one_row(tmp_path):
    model = module(lambda self, x, y: nn.functional.interpolate(x, y.shape, mode="bicubic", align_corners=True))
    run = exported(tmp_path, model, (torch.ones(2, 1, 4, 4), torch.ones(3, 5)), [{0: Dim.AUTO}] * 2)
    assert_close(run(torch.ones(1, 1, 4, 4), torch.ones(2, 5)), torch.ones(1, 1, 2, 5))
    with pytest.raises(ValueError, match=r"y.shape\[0\] >= 2"):
        run(torch.ones(1, 1, 4, 4), torch.ones(1, 5))


def test_a_slice_that_fits_any_sizes_from_two_up_is_checked(tmp_path):
    model = module(lambda self, x, y: x.flatten()[:4].mean() + y[: torch.sym_min(x.shape[0], 2)].mean())
    run = exported(tmp_path, model, (torch.ones(5, 6), torch.ones(7)), ({0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO}))
    answered = 0
    for rows, columns, length in itertools.product((1, 2, 4), repeat=3):
        x, y = torch.rand(rows, columns), torch.rand(length)
        with contextlib.suppress(ValueError):
            assert_close(run(x, y), model(x, y))
            answered += 1
    assert answered > 8


def test_a_branch_or_a_loop_may_rule_out_a_size_of_one(tmp_path):
    def forward(self, x, y, z):
        first = torch.cond(z.sum() > 0, lambda: z.sum(), lambda: x[:2].mean())
        _, second = torch.while_loop(lambda n, _: n < 2, lambda n, z: (n + 1, z + y[:2].mean()), (torch.tensor(0), z))
        return first + second

    run = exported(tmp_path, module(forward), [*map(torch.ones, (3, 4, 5))], [{0: Dim.AUTO}] * 3)
    assert run(*map(torch.ones, (2, 2, 1))).tolist() == [4]
    for sizes, words in (((1, 2, 2), "'x'.*at least 2"), ((2, 1, 2), "'y'.*at least 2")):
        with pytest.raises(ValueError, match=words):
            run(*map(torch.ones, sizes))


def test_state_that_would_be_wrong_is_refused(tmp_path):
    def returns_the_old(self, x):
        old, self.total = self.total, x + 1
        return old[1:]

    def shrinks(self, x):
        self.total = x[:1] + 1
        return x

    whole, x = torch.zeros(2, 3), torch.ones(3)
    entries = {
        "add": torch.export.export(module(add_to_total, total=whole[1]), (x,)),
        "read": torch.export.export(module(lambda self: self.whole * 1, whole=whole), ()),
    }
    for model, args, words in (
        (module(returns_the_old, total=x.clone()), (x,), "returns the buffer total and also assigns"),
        (module(shrinks, total=x.clone()), (x,), r"float32\[3\], is given a torch.float32\[1\]"),
        (module(add_to_total, total=whole[1], whole=whole), (x,), "shares memory with"),
        (entries, None, "writes to total, which shares memory with whole"),
    ):
        with pytest.raises(castiron.CastironError, match=words):
            exported(tmp_path, model, args)


def test_an_operator_with_an_effect_is_named(tmp_path):
    def forward(self, x):
        return torch.linalg.inv(x)

    with pytest.raises(castiron.FallbackError, match=r"linalg.* at .*test_models.py:\d+"):
        exported(tmp_path, module(forward), (torch.eye(2),))


def test_more_than_a_library_can_hold_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_MOST_DATA", 500)
    with pytest.raises(castiron.CastironError, match="Leave embed_weights off"):
        export_mlp(mlp(), tmp_path / "out", archs=HERE, embed_weights=True)


def test_a_view_of_a_written_input_is_refused_though_it_would_be_copied(tmp_path):
    model, examples = module(lambda self, x, y: x.add_(1) + y), (torch.ones(2, 2), torch.ones(2, 2))
    run, whole = exported(tmp_path, model, examples), torch.zeros(3, 2, 2)
    x, fixed = whole[1], np.broadcast_to(whole[1].numpy(), (2, 2))
    for args in ((x, x.T), (x, x[1].expand(2, 2)), (x.numpy(), x.numpy()[::-1]), (x, fixed)):
        with pytest.raises(ValueError, match="writes to input 'x', so it may not share memory with input 'y'"):
            run(*args)
    assert run(x, whole[::2, 0]).tolist() == [[1, 1], [1, 1]]  # it lies on both sides, and shares nothing
    package = torch._inductor.aoti_load_package(str(castiron.export(model, examples, tmp_path / "a.pt2", archs=HERE)))
    with pytest.raises(RuntimeError):
        package(x, x.T)
    assert package(whole[0].T, x.T).tolist() == [[2, 2], [2, 2]] and whole.sum() == 8


def test_a_write_to_an_input_is_one_that_autograd_knows_of(tmp_path):
    model, x = module(lambda self, x: x.mul_(2).sum()), torch.ones(2)
    package = torch._inductor.aoti_load_package(str(castiron.export(model, (x,), tmp_path / "model.pt2", archs=HERE)))
    for run in (package, exported(tmp_path, model, (x,))):
        loss = (x * torch.ones(2, requires_grad=True)).sum()
        run(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with pytest.raises(ValueError, match="needs gradients"):
        run(torch.ones(2, requires_grad=True) * 1)


def test_a_package_takes_nothing_but_tensors(tmp_path):
    with pytest.raises(castiron.CastironError, match="only tensors"):
        castiron.export(module(lambda self, x, k: x * k), (torch.ones(2), 2), tmp_path / "model.pt2")


def test_a_view_of_a_weight_follows_a_swap(tmp_path):
    model, x = module(lambda self, x: (self.layer(x) @ self.turned, self.row * 1, self.bits + 0)), torch.ones(3)
    model.layer = nn.Linear(3, 4, bias=False)
    weight = model.layer.weight.detach()
    model.turned, model.bits = weight[:, 1:].t().t(), weight.view(torch.int16)[1:]
    model.register_buffer("row", weight.t()[2], persistent=False)
    run = exported(tmp_path, model, (x,))
    assert_close(run(x), model(x))
    model.load_state_dict({"layer.weight": torch.randn(4, 3)})
    save_file(model.state_dict(), tmp_path / "other.safetensors")
    run.swap_weights(tmp_path / "other.safetensors")
    assert_close(run(x), model(x))
    model.layer.weight, model.turned = nn.Parameter((whole := torch.ones(5, 3))[:4]), whole[1:]
    with pytest.raises(castiron.CastironError, match="shares memory with layer.weight"):
        exported(tmp_path, model, (x,))


def test_a_long_chain_of_views(tmp_path):
    def forward(self, x):
        for _ in range(1100):
            x = x.t()
        return x + 1

    x = torch.randn(2, 3)
    assert_close(exported(tmp_path, module(forward), (x,))(x), x + 1)
