"""``inexact=``: the entries and attributes that need not come back exactly."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from ._options import names


class Inexact:
    def __init__(self, patterns: str | Iterable[str] | None) -> None:
        self.patterns = names("inexact", patterns)

    def covers(self, path: str) -> bool:
        """Whether a pattern names this path, such as ``data`` or ``model/head``, or a parent."""
        path = path.replace(".", "/")
        return any(fnmatchcase(f"{path}/", f"{each.replace('.', '/')}/*") for each in self.patterns)
