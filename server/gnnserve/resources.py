"""This module finds how many cores, how much memory and how many files this process may use.

In a container, the process may use less than the host has.
"""

import ctypes
import math
import os
import resource
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = CGROUP) -> int:
    """Return the number of physical cores, limited by CPU affinity and by the cgroup's quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    # cgroup v2 keeps the quota and its period in one file, and cgroup v1 keeps them in two.
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        match [number for name in files for number in _numbers(cgroup / name)]:
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def free_host_bytes(cgroup: Path = CGROUP) -> int:
    """Return the host's available memory, limited by what the cgroup still allows this process."""
    free = psutil.virtual_memory().available
    # The first file holds the limit under cgroup v2, and the second under cgroup v1.
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        for limit in _numbers(cgroup / name):
            # The memory in use is read from the process, and not from the cgroup. The cgroup's
            # figure includes cached file pages, which the kernel frees when memory is needed. The
            # process's `rss` includes the pages of its mapped files too. Those are counted in
            # `shared`, which is therefore added back as free.
            used = psutil.Process().memory_info()
            free = min(free, limit - used.rss + getattr(used, "shared", 0))
    return max(free, 0)


def max_open_files() -> float:
    """Return how many files the process may have open. Every socket counts as a file."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if limit == resource.RLIM_INFINITY else limit


def release_free_memory() -> None:
    """Ask glibc, if it is the C library, to give freed memory back to the operating system.

    By itself, glibc does not give back freed memory that lies between blocks still in use. After a
    model is reloaded, such gaps add up to hundreds of MB.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _numbers(path: Path) -> list[int]:
    """Return the numbers in a cgroup file, leaving out "max" and "-1", which mean no limit."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
