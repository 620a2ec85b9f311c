"""The amount of memory that is available to this process."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_total_memory_bytes() -> int:
    """Return the lowest of the cgroup limits and physical memory, or 8 GiB if all are unknown."""
    sizes = []
    with suppress(AttributeError, ValueError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    # A container may mount its own cgroup as the root, so the root is always read.
    cgroups = {PurePosixPath()}
    with suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIP_FILE.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):  # v2 lists no controllers
                cgroup = PurePosixPath(path.lstrip("/"))
                cgroups |= {cgroup, *cgroup.parents}
    for cgroup in cgroups:
        for limit_file in (f"{cgroup}/memory.max", f"memory/{cgroup}/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # "max" means no limit
                sizes.append(int((_CGROUP_ROOT / limit_file).read_text()))
    return min(sizes, default=8 * 1024**3)
