"""This module reads a process's memory use in bytes, as Linux counts it.

Resident memory includes the loaded pages of mapped files.
"""

import re
from pathlib import Path


def resident(pid: int | str = "self") -> int:
    return _status(pid, "VmRSS")


def anonymous(pid: int | str = "self") -> int:
    """Return the resident bytes that no file backs, which Linux cannot drop under pressure."""
    return _status(pid, "RssAnon")


def peak(pid: int | str = "self") -> int:
    return _status(pid, "VmHWM")


def deleted_files(pid: int) -> int:
    """Count the deleted files that a process still has mapped, which still take up disk space."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return len({line.split()[4] for line in lines if line.endswith("(deleted)")})


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _status(pid: int | str, field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
