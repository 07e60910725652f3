"""Byte counts as people write and read them."""

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Read "4096", "64MiB" (powers of 1,024) or "1.5GB" (powers of 1,000). Raises ValueError."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError("a size such as 512MiB or 2GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{round(size_bytes, 1):g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:,.1f} TiB"
