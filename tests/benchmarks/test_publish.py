"""The published figures are the results files', and no gap in those can flatter castiron."""

import shutil

import pytest


def test_the_performance_page_and_the_headline_are_up_to_date(script):
    for path, text in script("publish").pages().items():
        assert path.read_text() == text, "run python benchmarks/publish.py"


def rows(workload, **contenders):
    return [
        {"workload": workload, "contender": name.replace("_", "-"), **(x if isinstance(x, dict) else {"time": x})}
        for name, x in contenders.items()
    ]


@pytest.mark.parametrize(
    "contenders, expected",
    [
        ({"castiron": 2, "eager": 8, "inductor": 6, "onnxruntime": 4, "openvino": 3}, 1.5),
        ({"castiron": 4, "castiron_frozen": 2, "eager": 3, "inductor": 6}, 1.5),
        ({"castiron": 2, "eager": 8, "inductor": {"failed": "no"}}, 4),
        ({"castiron_graphs": {"failed": "no"}, "castiron": 2, "eager": 8, "inductor_graphs": 1}, 0.5),
        ({"castiron": {"failed": "no"}, "eager": 8, "inductor": 6}, "castiron fails"),
        ({"castiron": {"time": 2, "error": "nan"}, "eager": 8, "inductor": 6}, "castiron's result is not finite"),
        ({"castiron": 2, "eager": 8, "inductor": {"unfinished": "late"}}, "a peer was not measured"),
        ({"castiron": 2, "eager": 8}, "a peer was not measured"),
        ({}, "not measured"),
    ],
)
def test_a_ratio_is_to_the_best_peer(script, contenders, expected):
    data = {"command": "--with castiron,inductor", "rows": rows("w", **contenders)}
    (found,) = script("ratios").comparisons(data, ["w"])
    assert (found.problem or found.ratio) == expected


def test_the_headline_has_the_mean_the_worst_and_what_is_left_out(script, tmp_path):
    publish, results = script("publish"), script("results")
    shutil.copytree(publish.HERE / "results", tmp_path, dirs_exist_ok=True)
    header = {"format": 1, "commit": "abc", "hardware": "A GPU", "versions": {}, "command": "--with inductor-graphs"}
    measured = [
        *rows("vit_infer", castiron_graphs={"time": 1, "error": 0.01, "first": 3}, eager=9, inductor_graphs=8),
        *rows("vit_infer_mask_free", castiron_graphs=0.5, eager=9, inductor_graphs=0.25),
        *rows("unet_infer", castiron_graphs={"failed": "no"}, castiron=2, eager=9, inductor_graphs=1),
        *rows("swin_infer", castiron_graphs={"failed": "no"}, castiron={"failed": "no"}, inductor_graphs=1),
    ]
    results.write(tmp_path / "zoo-gpu.json", header, measured)
    for text in publish.pages(tmp_path).values():
        assert "| A GPU | 2.00 (2 of 13 models) | 0.50, `unet_infer` |" in text
        assert "`swin_infer` (castiron fails)" in text
        assert "With CUDA graphs castiron fails on `unet_infer`" in text
        assert "`vit_infer` goes from 8.00 to 0.50" in text
        assert "`vit_infer`, at 0.25" in text
