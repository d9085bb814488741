import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from forerun_kernels.cpu import CpuKernels
from forerun_kernels.host import free_memory, usable_cores
from test_support.kernels import linear, same_bits


def resident_mebibytes():
    return psutil.Process().memory_info().rss >> 20


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "2000000 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "350000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ("2:cpu,cpuacct:/box", {"cpu,cpuacct/cpu.cfs_quota_us": "2000", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_affinity_and_the_quota(monkeypatch, tmp_path, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


def test_many_callers_can_share_more_threads_than_there_are_cores():
    kernels = CpuKernels(threads=2 * usable_cores() + 1)
    matrix, inputs = kernels.pack(torch.randn(700, 64)), torch.randn(4, 3, 64)
    expected = [linear(CpuKernels(threads=1), x, matrix) for x in inputs]

    def call_often(caller):
        return all(same_bits(linear(kernels, inputs[caller], matrix), expected[caller]) for _ in range(300))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(call_often, range(4)))


def test_idle_threads_sleep_and_end_with_their_back_end():
    def new_threads():
        return [thread for thread in psutil.Process().threads() if thread.id not in before]

    before = {thread.id for thread in psutil.Process().threads()}
    kernels = CpuKernels(threads=3)
    time.sleep(0.3)
    assert [thread.user_time + thread.system_time < 0.05 for thread in new_threads()] == [True, True]
    del kernels
    time.sleep(0.05)
    assert new_threads() == []


def test_a_new_cache_commits_no_memory():
    kernels, before = CpuKernels(), resident_mebibytes()
    cache = kernels.new_cache(8192, 16, 32, 64, torch.bfloat16)
    assert resident_mebibytes() - before < 16
    del cache


def test_a_dropped_matrix_returns_its_memory():
    kernels, weight = CpuKernels(), torch.zeros(2048, 4096)
    matrix = kernels.pack(weight)
    held = resident_mebibytes()
    del matrix
    assert held - resident_mebibytes() >= 30


def test_the_bandwidth_probe_reports_bytes_a_second():
    started = time.perf_counter()
    bandwidth = CpuKernels().read_bandwidth(mebibytes=16)
    assert (16 << 20) / (time.perf_counter() - started) < bandwidth < 1e14


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/pod/box", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/pod/box", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
@pytest.mark.parametrize(("group", "free"), [("", 3000), ("pod", 3000), ("pod/box", 3000), ("other", 8 << 10)])
def test_free_memory_respects_every_enclosing_limit_and_counts_page_cache_as_free(
    tmp_path, line, folder, files, group, free
):
    limited, (limit, usage, reclaimable) = tmp_path / "sys/fs/cgroup" / folder / group, files
    for each in limited, tmp_path / "proc/self":
        each.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line + "\n")
    (tmp_path / "proc/meminfo").write_text("MemTotal: 20 kB\nMemAvailable: 8 kB\n")
    (limited / limit).write_text("5000\n")
    (limited / usage).write_text("3000\n")
    (limited / "memory.stat").write_text(f"anon 2000\n{reclaimable} 1000\n")
    assert free_memory(tmp_path) == free
