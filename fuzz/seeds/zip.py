"""Archives from zipfile: stored and deflated, plain and zip64."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock


def seeds(scratch: Path) -> Iterator[bytes]:
    path = scratch / "seed.zip"
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        for limit in (zipfile.ZIP64_LIMIT, 8):
            with (
                mock.patch("zipfile.ZIP64_LIMIT", limit),
                zipfile.ZipFile(path, "w", method) as archive,
            ):
                archive.comment = b"comment"
                archive.writestr("folder/", b"")
                archive.writestr("folder/short", bytes(range(40)))
                archive.writestr("long", b"abc" * (200_000 if method else 20))
            yield path.read_bytes()
