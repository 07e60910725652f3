import pytest

from gnnserve.resources import free_host_bytes, usable_cores


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": str(8 << 30)},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": str(8 << 30),
        },
    ],
    ids=["v2", "v1"],
)
def test_threads_and_memory_follow_a_containers_limits(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 1
    assert 0 < free_host_bytes(tmp_path) < 8 << 30


def test_no_limit_means_the_machines(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000")
    assert usable_cores(tmp_path) == usable_cores(tmp_path / "absent")
