"""What other tools see of castiron: PyTorch's profiler, and logging."""

import logging

import torch


def test_kernels_show_in_the_profiler_under_their_operators(device):
    fast = torch.compile(lambda x, w: (x @ w).tanh().cumsum(0), backend="castiron")
    args = torch.randn(200, 64, device=device), torch.randn(64, 96, device=device)
    fast(*args)
    with torch.profiler.profile() as profile:
        fast(*args)
        torch.cuda.synchronize() if device == "cuda" else None
    names = [event.name for event in profile.events() if event.device_type.name == device.upper()]
    for operator in ("mm", "tanh", "cumsum") if device == "cpu" else ("tanh", "cumsum"):
        assert sum("fused_" in name and operator in name for name in names) == 1, names


def test_compiles_and_fallbacks_are_logged_and_nothing_is_printed(caplog, capfd):
    with caplog.at_level(logging.DEBUG, "castiron"):
        torch.compile(lambda x: torch.linalg.inv(x + 2.125), backend="castiron")(torch.eye(3))
    for expected in ("lowering: ", "building kernels: ", "inference graph: ", "fallback: aten.linalg_inv_ex"):
        assert expected in caplog.text
    assert capfd.readouterr() == ("", "")
