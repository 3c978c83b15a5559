from collections.abc import Iterator
from pathlib import Path

from seed_folders import checkpoints


def seeds(scratch: Path) -> Iterator[bytes]:
    return (files["notes.json"] for files in checkpoints() if "notes.json" in files)
