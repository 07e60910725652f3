"""The cores, memory and files that this process may use: in a container, less than the host has."""

import ctypes
import math
import os
import resource
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = CGROUP) -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        match [number for name in files for number in _numbers(cgroup / name)]:
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def free_host_bytes(cgroup: Path = CGROUP) -> int:
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # v2, v1
        for limit in _numbers(cgroup / name):
            # The cgroup's own count includes file pages that the kernel would give back.
            used = psutil.Process().memory_info()
            free = min(free, limit - used.rss + getattr(used, "shared", 0))
    return max(free, 0)


def max_open_files() -> float:
    """Every socket counts as a file."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if limit == resource.RLIM_INFINITY else limit


def release_free_memory() -> None:
    """glibc keeps what has been freed between live blocks: after a reload, hundreds of MB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup file. "max" and "-1" mean no limit, and are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
