"""The cores that a container gives time on, as the compiler and an exported library count them."""

import subprocess

import pytest

from castiron.exporting.compiler import OWN
from castiron.targets.cpu import features
from castiron.targets.cpu.toolchain import find_compiler

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quotas")
    main = "int main(int count, char **words) { return (int)within_cgroups(64, words[1]); }"
    (folder / "main.c").write_text(f'#include "system.c"\n{main}\n')
    subprocess.run([*find_compiler(), f"-I{OWN}", "main.c", "-o", "count", "-pthread", "-ldl"], cwd=folder, check=True)
    return folder / "count"


@pytest.mark.parametrize(
    "groups, files, cores",
    [
        ("0::/\n", {"cpu.max": "350000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "500000 100000"}, 2),
        (V1, version_1("cpu/docker/abc", "400000"), 4),
        (V1, version_1("cpu", "600000"), 6),
        (V1, version_1("cpu", "-1") | version_1("cpu/other", "100000"), 64),
        (None, {"cpu.max": "500000 100000"}, 5),
    ],
)
def test_quotas(tmp_path, counter, groups, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in files.items():
        if text is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    assert min((64, *features.cgroup_quotas(str(tmp_path)))) == cores
    assert subprocess.run([counter, tmp_path]).returncode == cores


def test_schedules_and_compile_jobs_keep_to_the_quota(monkeypatch):
    monkeypatch.setattr(features, "cgroup_quotas", lambda: (1,))
    assert features.available_cores() == features.host_target().processors == 1
