from collections.abc import Iterator
from pathlib import Path


def seeds(scratch: Path) -> Iterator[bytes]:
    yield from (b"90", b"90s", b"10 min", b"1.5H", b"1h30m", b"2 days, 3 hours", b"250ms")
    yield from (b"500MB", b"2 GiB", b"0.5 tb", b"18446744073709551615", b"1e9", b"3 minuets")
