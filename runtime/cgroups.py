"""The limits that Linux control groups put on this process, as in a container or a Slurm job."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def read_memory_limit() -> float:
    """Return the memory limit in bytes, or infinity if there is none."""
    limits = [math.inf]
    for directory in _list_cgroup_directories("memory"):
        for filename in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2, then v1
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                limits.append(int((directory / filename).read_text()))
    return min(limits)


def read_cpu_limit() -> float:
    """Return the CPU quota in cores, or infinity if there is none."""
    limits = [math.inf]
    for directory in _list_cgroup_directories("cpu"):
        for filenames in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):  # cgroup v2, then v1
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = map(int, " ".join((directory / name).read_text() for name in filenames).split())
                if quota > 0:  # v1 writes -1 for no quota
                    limits.append(quota / period)
    return min(limits)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup for `controller` and of its ancestors, whose limits apply too.

    A container may mount only one of them, as the root.
    """
    try:
        lines = MEMBERSHIP_PATH.read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):  # v2 has one hierarchy, with no name
            cgroup = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / ancestor for ancestor in (cgroup, *cgroup.parents))
