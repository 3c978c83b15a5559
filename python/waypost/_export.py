"""``waypost.export``."""

import os

from . import _native, _options
from ._log import logger
from ._options import PathLike


def export(
    run: PathLike,
    destination: PathLike,
    *,
    step: int | None = None,
    best: bool = False,
    entry: str | None = None,
    shard_size: int | str | None = None,
) -> None:
    """Writes a checkpoint's model as ``from_pretrained`` or ``load_from_checkpoint`` opens it.

    It is the command ``waypost export``, and imports no framework.
    """
    remarks = _native.export(
        os.path.expanduser(run),
        os.path.expanduser(destination),
        -1 if step is None else _options.count("step", step, 0),
        best,
        entry,
        _options.size_bytes("shard_size", shard_size),
    )
    for remark in remarks.splitlines():
        logger.warning("%s", remark)
