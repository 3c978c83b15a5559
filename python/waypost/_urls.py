"""A checkpoint's URL in the place of its path."""

import re
from pathlib import Path, PosixPath
from typing import Self


class Url(PosixPath):
    """Keeps the slashes after its scheme, of which a plain ``Path`` would leave one."""

    _after_scheme = "://"

    def __str__(self) -> str:
        return re.sub(r"(^|::)([\w+.-]+):/", rf"\1\2{self._after_scheme}", super().__str__())

    def absolute(self) -> Self:
        return self


class HostlessUrl(Url):
    """Such as ``hdfs:///runs``."""

    _after_scheme = ":///"


def path_or_url(text: str) -> Path:
    if "://" not in text:
        return Path(text)
    return HostlessUrl(text) if ":///" in text else Url(text)
