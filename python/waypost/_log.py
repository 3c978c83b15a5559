"""The package's log, and the engine's messages on their way to it."""

import logging
import sys
import warnings
from contextlib import suppress

from ._errors import WaypostWarning
from ._printable import printable_message

logger = logging.getLogger("waypost")

_INFO, _WARNING, _DAMAGE, _DIVERGENCE, _NOTICE = range(5)


def _escape(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    if (escaped := printable_message(text)) != text:
        record.msg, record.args = escaped, ()
    return True


logger.addFilter(_escape)


def notice(text: str) -> None:
    """A line that shows even in a program that has set up no logging."""
    if logger.hasHandlers() or logger.level > logging.INFO:
        logger.info("%s", text)
    else:
        with suppress(OSError, ValueError):  # a closed terminal must not cost a save
            print(printable_message(text), file=sys.stderr, flush=True)


def engine_message(level: int, text: str) -> None:
    if level == _NOTICE:
        notice(text)
    elif level != _DIVERGENCE or logger.hasHandlers():
        logger.log(logging.INFO if level == _INFO else logging.WARNING, "%s", text)
    if level in (_DAMAGE, _DIVERGENCE):
        warnings.warn(printable_message(text), WaypostWarning, stacklevel=_depth_of_script())


def _depth_of_script() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        depth, frame = depth + 1, frame.f_back
    return depth
