"""How much memory this process may still take."""

import os
from pathlib import Path

_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)


def free_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's available memory, or what a container's limit leaves if that is less."""
    free = _available_bytes()
    for limit, usage, stat, reclaimable in _CGROUP_FILES:
        try:
            stats = dict(line.split() for line in (cgroup / stat).read_text().splitlines())
            used = int((cgroup / usage).read_text()) - int(stats[reclaimable])
            free = min(free, int((cgroup / limit).read_text()) - used)
        except (OSError, ValueError, KeyError):  # no such cgroup, or its limit is "max"
            continue
    return free


def _available_bytes() -> int:
    try:
        import psutil
    except ImportError:  # a bare machine that only checks the kernels; this figure leaves out the page cache
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(psutil.virtual_memory().available)
