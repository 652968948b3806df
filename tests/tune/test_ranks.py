"""Two gloo processes on loopback divide the tuner's work. This file is also the program that each of them runs."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

from castiron.tune import ranks


def main(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    store = dist.group.WORLD.get_group_store()

    def run(name, pieces, fate=lambda: None):
        def work(some):
            with contextlib.suppress(RuntimeError):  # the store may be gone
                store.set(f"{name} {rank}", "claimed")
                fate()
            return [f"{piece} by {rank}" for piece in some]

        print(json.dumps({name: ranks.divided([name + piece for piece in pieces], work)}), flush=True)

    def both(name):
        return lambda: store.wait([f"{name} {1 - rank}"])

    run("same", "abcd", both("same"))
    run("other", "ab" if rank else "bcd")
    ranks.PATIENCE = 0.3
    if rank == int(os.environ["DYING_RANK"]):
        run("dying", "abcd", lambda: (both("dying")(), time.sleep(0.2), os._exit(0)))
    run("dying", "abcd", both("dying"))
    os._exit(0)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("dying", [0, 1], ids=["the rank with the store dies", "the other dies"])
def test_ranks_share_work_and_never_hang(dying, unused_port):
    environment = os.environ | {"DYING_RANK": str(dying), "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, __file__, str(rank), str(unused_port)] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    lines = [[json.loads(line) for line in output.splitlines() if line.startswith("{")] for output in outputs]
    first, second = ({name: found for line in each for name, found in line.items()} for each in lines)
    assert first["same"] == second["same"] == {f"same{x}": f"same{x} by {n % 2}" for n, x in enumerate("abcd")}
    assert (len(first["other"]), len(second["other"])) == (3, 2)
    assert first["other"]["otherb"] == second["other"]["otherb"]
    assert (second, first)[dying]["dying"] == {f"dying{x}": f"dying{x} by {1 - dying}" for x in "abcd"}


@pytest.fixture
def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
