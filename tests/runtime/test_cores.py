import os
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.helpers import assert_close, build
from torch.export import Dim

import torchkiln
from torchkiln.common import cores, cpus

SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}\n"
    for n in range(16)
}
V1 = "sys/fs/cgroup/cpu,cpuacct/"


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(16), 16),
        (SIBLINGS, range(16), 8),
        (SIBLINGS, [0, 1, 8], 2),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "250000 100000\n"}, range(16), 3),
        (
            {
                "proc/self/cgroup": "0::/pod/job:1\n",
                "sys/fs/cgroup/pod/job:1/cpu.max": "max 100000\n",
                "sys/fs/cgroup/pod/cpu.max": "400000 100000\n",
                "sys/fs/cgroup/other/cpu.max": "100000 100000\n",
            },
            range(16),
            4,
        ),
        (
            {
                "proc/self/cgroup": "5:cpuset:/a\n4:cpu,cpuacct:/docker/unseen\n",
                V1 + "cpu.cfs_quota_us": "50000\n",
                V1 + "cpu.cfs_period_us": "100000\n",
            },
            range(16),
            1,
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/\n",
                V1 + "cpu.cfs_quota_us": "-1\n",
                V1 + "cpu.cfs_period_us": "100000\n",
            },
            range(6),
            6,
        ),
    ],
)
def test_usable_cores(files, allowed, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert cores.usable_cores() == expected


def test_one_file_gives_the_same_bits_on_any_number_of_threads(tmp_path):
    taps, narrow, weight = (
        torch.randn(32, 32, 3, 3) / 17,
        torch.randn(70, 32, 3, 3) / 17,
        torch.randn(70, 64) / 8,
    )

    def model(x):
        x = F.conv2d(F.conv2d(x, taps, padding=1), narrow, stride=2).flatten(2).mT @ weight
        return F.scaled_dot_product_attention(x, x, x).softmax(-1)

    x = torch.randn(2, 32, 50, 61)
    build(model, x, dynamic=({0: Dim.DYNAMIC},)).save(tmp_path / "model.vmfb")
    for given in (x, torch.randn(5, 32, 50, 61)):
        alone, *others = (
            torchkiln.load(tmp_path / "model.vmfb", threads)(given.numpy())
            for threads in (1, 2, 3, 32)
        )
        assert_close(torch.from_numpy(alone), model(given))
        assert all(np.array_equal(alone, other) for other in others)


def test_a_kernel_has_pieces_for_a_large_machine(tmp_path):
    layers = [
        torch.nn.Conv2d(64, 256, 1),
        torch.nn.Conv2d(256, 128, 3, 2),
        torch.nn.Conv2d(128, 128, 1),
    ]
    x = torch.randn(1, 64, 56, 56)
    build(torch.nn.Sequential(*layers), x, cpu="x86-64-v4", dump_ir=tmp_path)
    lowered = next(tmp_path.glob("*lower.mlir")).read_text()
    counts = [int(x) for x in re.findall(r'"flow.dispatch"\(%c(\d+)', lowered)]
    assert len(counts) == 4
    assert min(counts[:3]) >= 64  # The last only transposes a small result.


@pytest.mark.parametrize(
    ("known", "kib"),
    [
        ({"hw.perflevel0.l2cachesize": 12 << 20, "hw.perflevel0.cpusperl2": 4}, 3072),
        ({"hw.l2cachesize": 256 << 10}, 256),
        ({}, 1),
    ],
)
def test_a_macs_cache_is_one_cores_share(monkeypatch, known, kib):
    monkeypatch.setattr(cpus, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cpus, "_sysctl", lambda name: known.get(name, 0))
    assert cpus._host_l2_bytes(1024) == kib << 10
