from collections.abc import Iterator
from pathlib import Path

from seed_folders import checkpoints, pack


def seeds(scratch: Path) -> Iterator[bytes]:
    return map(pack, checkpoints())
