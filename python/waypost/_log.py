"""The package's log, and the engine's messages on their way to it."""

import logging
import warnings

from ._errors import WaypostWarning
from ._printable import printable_message

logger = logging.getLogger("waypost")

_INFO, _WARNING, _DAMAGE = range(3)


def _escape(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    if (escaped := printable_message(text)) != text:
        record.msg, record.args = escaped, ()
    return True


logger.addFilter(_escape)


def engine_message(level: int, text: str) -> None:
    logger.log(logging.INFO if level == _INFO else logging.WARNING, "%s", text)
    if level == _DAMAGE:
        warnings.warn(text, WaypostWarning, stacklevel=3)
