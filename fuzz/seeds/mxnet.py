"""The .params files that MXNet wrote for the tests."""

from collections.abc import Iterator
from pathlib import Path

DATA = Path(__file__).parents[2] / "tests" / "data" / "mxnet"


def seeds(scratch: Path) -> Iterator[bytes]:
    for path in sorted(DATA.glob("*.params")):
        yield path.read_bytes()
