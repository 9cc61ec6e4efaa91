"""This machine's cores and its memory allocator."""

import ctypes
import math
import os
import platform
from contextlib import suppress
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h

CGROUP = Path("/sys/fs/cgroup")
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2, then v1


def available_cores() -> int:
    """Return the cores that this process may use. A container sees all of its host's, but has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # no limit is written as max, or as -1
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def reuse_freed_memory(kept_bytes: int = 64 << 20) -> None:
    """Make glibc keep freed memory. Otherwise each batch pays again for faulting in its pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, min(kept_bytes // 4, 32 << 20))  # which is the most that glibc allows
        mallopt(M_TRIM_THRESHOLD, kept_bytes)
