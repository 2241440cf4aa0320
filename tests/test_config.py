"""The settings under `dgd.`, and the memory that their default comes from."""

import dask
import psutil
import pytest
from cases import case_b

import dgd
from dgd.config import machine_memory

V1 = "35 25 0:30 {top} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory"
V2 = "30 25 0:26 {top} /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw"
NO_LIMIT = 2**63 - 4096


@pytest.mark.parametrize(("wrong", "right"), [("memroy", "memory"), ("caching", "cache")])
def test_a_misspelt_setting_suggests_the_nearest(wrong, right):
    message = f"'dgd.{wrong}'.*Did you mean 'dgd.{right}'"
    with dask.config.set({f"dgd.{wrong}": 1}), pytest.raises(ValueError, match=message):
        dgd.Ridge().fit(*case_b())


@pytest.mark.parametrize(
    ("mount", "groups", "limits", "expected"),
    [
        (V2.format(top="/"), "0::/job/step", {"job/step": "max", "job": 3000, "other": 5}, 3000),
        (V2.format(top="/"), "0::/job/step", {"job/step": 2000, "job": 3000}, 2000),
        (V2.format(top="/"), "0::/", {"": 4000, "job": 5}, 4000),
        (V2.format(top="/"), "0::/job", {"job": "max"}, None),
        (
            V1.format(top="/"),
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/other",
            {"slurm/job/step": NO_LIMIT, "slurm/job": 6000, "": NO_LIMIT, "other": 5},
            6000,
        ),
        (V1.format(top="/docker/a"), "4:memory:/docker/a/job", {"job": 7000, "": 8000}, 7000),
    ],
)
def test_the_lowest_limit_of_a_cgroup_and_its_ancestors(mount, groups, limits, expected, tmp_path):
    files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mount}
    name = "memory.max" if "cgroup2" in mount else "memory.limit_in_bytes"
    files |= {f"{mount.split()[4][1:]}/{group}/{name}": limit for group, limit in limits.items()}
    for path, content in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    assert machine_memory(tmp_path) == (expected or psutil.virtual_memory().total)


def test_a_machine_without_cgroups(tmp_path):
    assert machine_memory(tmp_path) == psutil.virtual_memory().total
