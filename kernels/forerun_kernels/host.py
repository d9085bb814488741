"""The platform of back ends that compute on the CPU: the cores and the memory that this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# A group's limit, its usage, and the part of that which the system can take back; in cgroup v2, and in v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class HostPlatform:
    """`forerun_kernels.protocol.Platform`."""

    buckets: tuple[int, ...] = ()
    pass_rows = 512
    asynchronous = False
    spare_blocks = 0
    collectives = "gloo"
    captures_torch = False
    needs_self_test = False
    memory_profiler = None

    def synchronize(self) -> None:
        pass

    def free_bytes(self) -> int:
        return free_memory()


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, or the whole cores in the cgroup's quota if those are fewer."""
    return max(1, int(min([len(os.sched_getaffinity(0)), *_quotas(root)])))


def free_memory(root: Path = Path("/")) -> int:
    """The machine's available bytes, or what a cgroup's limit leaves if that is less."""
    return min([_figure(root / "proc/meminfo", "MemAvailable:") << 10, *_allowances(root)])


def _quotas(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders(root, "cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            # No limit is "max" in cgroup v2, and -1 in v1.
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    yield quota / period


def _allowances(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders(root, "memory"):
        for limit, usage, reclaimable in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such group, or its limit is "max"
                used = int((folder / usage).read_text()) - _figure(folder / "memory.stat", reclaimable)
                yield int((folder / limit).read_text()) - used


def _figure(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, whose limits apply too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePosixPath(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / path for path in (group, *group.parents))
