"""Prints those of the NAME==VERSION arguments that are not installed, without asking an index."""

import sys
from importlib import metadata


def is_installed(pin: str) -> bool:
    name, version = pin.split("==")
    try:
        return metadata.version(name).partition("+")[0] == version
    except metadata.PackageNotFoundError:
        return False


print(*(pin for pin in sys.argv[1:] if not is_installed(pin)))
