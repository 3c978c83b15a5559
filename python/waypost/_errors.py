"""Every refusal is a ``waypost.Error``."""

import os
from typing import TYPE_CHECKING

from ._printable import printable_message

if TYPE_CHECKING:
    from ._load_into import Report


class Error(Exception):
    """The base of every refusal."""

    __module__ = "waypost"

    def __str__(self) -> str:
        return printable_message(super().__str__())


class UsageError(Error, ValueError):
    """An argument or option is wrong, or a value cannot be saved."""

    __module__ = "waypost"


class CorruptError(Error):
    """Stored bytes are damaged, missing or malformed."""

    __module__ = "waypost"


class MismatchError(Error):
    """Names, shapes or dtypes do not fit the target."""

    __module__ = "waypost"

    report: "Report | None" = None
    """From ``load_into``, what would have loaded."""


class LockedError(Error):
    """Another process writes this run."""

    __module__ = "waypost"


class UnsupportedError(Error):
    """A format that Waypost does not read, a file past a limit, or one from a later release."""

    __module__ = "waypost"


class RankTimeoutError(Error, TimeoutError):
    """Another rank did not answer."""

    __module__ = "waypost"


class StorageError(Error, OSError):
    """The file system or the network failed. ``errno`` holds the cause where there is one."""

    __module__ = "waypost"

    def __str__(self) -> str:
        return printable_message(str(self.strerror or super().__str__()))


class NotFoundError(StorageError, FileNotFoundError):
    """No such path, checkpoint or step."""

    __module__ = "waypost"


class ExistsError(StorageError, FileExistsError):
    """Something is in the way, and was left alone."""

    __module__ = "waypost"


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed."""

    __module__ = "waypost"


class WaypostWarning(UserWarning):
    """Something that is no error, but that can cost a run if nobody looks."""

    __module__ = "waypost"

    def __str__(self) -> str:
        return printable_message(super().__str__())


_CANCELLED = 12

# By wp_status.
_CLASSES: dict[int, type[Error]] = {
    1: UsageError,
    2: OutOfMemoryError,
    3: NotFoundError,
    4: ExistsError,
    5: StorageError,
    6: CorruptError,
    7: MismatchError,
    8: LockedError,
    9: UnsupportedError,
    10: UnsupportedError,
    11: RankTimeoutError,
}


def from_status(status: int, system_error: int, message: bytes) -> Error:
    """The exception for an error of the C library."""
    kind = _CLASSES.get(status, Error)
    text = os.fsdecode(message)
    return kind(system_error, text) if system_error and issubclass(kind, OSError) else kind(text)


def to_status(exception: BaseException) -> tuple[int, int, bytes]:
    """The status, errno and message with which an exception crosses the C library."""
    status = next((number for number, kind in _CLASSES.items() if type(exception) is kind), None)
    text = str(exception) if status else f"{type(exception).__name__}: {exception}"
    message = text.replace("\0", "").encode(errors="backslashreplace")
    return status or _CANCELLED, getattr(exception, "errno", None) or 0, message
