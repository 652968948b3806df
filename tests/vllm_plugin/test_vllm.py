"""vLLM's real compilation classes, on the CPU. `./dev test-vllm` makes the environment for these."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not any(importlib.metadata.distributions(name="vllm")), reason="needs vLLM")


@pytest.fixture
def serve(tmp_path):
    def run(config, *flags, **environment):
        environment = os.environ | {
            "VLLM_CACHE_ROOT": str(tmp_path / "vllm"),
            "CASTIRON_CACHE_DIR": str(tmp_path / "castiron"),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "CASTIRON_STRICT": "1",
            **environment,
        }
        command = [sys.executable, Path(__file__).with_name("toy.py"), json.dumps(config), *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


@pytest.mark.parametrize("ahead_of_time", ["1", "0"])
def test_equal_pieces_compile_once_and_a_second_start_compiles_nothing(serve, tmp_path, ahead_of_time):
    config, environment = (
        {"mode": 3, "compile_sizes": [4]},
        {"CASTIRON_VLLM": "1", "VLLM_USE_AOT_COMPILE": ahead_of_time},
    )
    told = serve(config, "piecewise", **environment)
    assert (told["platform"], told["custom_ops"], told["pieces"]) == ("CastironPlatform", ["none"], 5)
    assert told["compiles"] == 3 * 2  # the first piece, the last, and those between; for 4 tokens, and for any number
    assert serve(config, "piecewise", **environment)["compiles"] == 0
    if ahead_of_time == "1":
        assert serve(config, "piecewise", **environment, CASTIRON_CACHE_DIR=str(tmp_path / "empty"))["compiles"] == 6


def test_where_vllm_does_not_cut_the_plugin_takes_the_whole_graph(serve):
    told = serve({}, CASTIRON_VLLM="1")
    assert (told["backend"], told["compiles"]) == ("castiron", 1)


def test_the_plain_route_needs_no_plugin(serve):
    config = {"mode": 2, "backend": "castiron", "custom_ops": ["none"]}
    told = serve(config)
    assert told["platform"] != "CastironPlatform" and told["compiles"] == 1
    assert serve(config)["compiles"] == 0
