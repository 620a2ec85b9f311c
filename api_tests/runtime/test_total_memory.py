import os

import pytest

from evalsvc.runtime import total_memory
from evalsvc.server.settings import Settings

PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
CASES = {
    "v2_own_cgroup": ("0::/a/b:c", {"a/b:c/memory.max": 100, "a/memory.max": 200}, 100),
    "v2_ancestor": ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 200}, 200),
    "v2_sibling": ("0::/a/b", {"a/b/memory.max": "max", "a/c/memory.max": 1}, PHYSICAL_BYTES),
    "v2_container": ("0::/", {"memory.max": 300}, 300),
    "v1_ancestor": (
        "5:cpu,cpuacct:/other\n4:memory:/a/b\n0::/",
        {
            "memory/a/b/memory.limit_in_bytes": 2**63 - 4096,
            "memory/a/memory.limit_in_bytes": 400,
            "memory/other/memory.limit_in_bytes": 1,
        },
        400,
    ),
    "v1_container": ("4:memory:/docker/id", {"memory/memory.limit_in_bytes": 500}, 500),
    "no_membership_file": (None, {"memory.max": 600}, 600),
}


@pytest.mark.parametrize(("membership", "limits", "expected"), CASES.values(), ids=CASES)
def test_memory_is_the_lowest_limit_of_the_cgroup_and_its_ancestors(
    membership, limits, expected, tmp_path, monkeypatch
):
    monkeypatch.delenv("EVALSVC_MEMORY_BYTES", raising=False)
    monkeypatch.setattr(total_memory, "_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(total_memory, "_CGROUP_ROOT", tmp_path)
    if membership:
        (tmp_path / "cgroup").write_text(f"{membership}\n")
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert Settings().memory_bytes == expected
