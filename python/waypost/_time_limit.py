"""``stop_after=``: how long a job has."""

import os
import re
import subprocess
import time
from collections.abc import Callable
from datetime import datetime

from ._errors import UsageError
from ._options import Duration, duration_ns


def _slurm_end() -> float | None:
    """None for a job with no limit. Slurm sets the variable from 23.02 on."""
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
        return float(end) or None
    if not (job := os.environ.get("SLURM_JOB_ID")):
        raise UsageError(
            'stop_after="slurm" needs a SLURM job, but neither SLURM_JOB_END_TIME nor SLURM_JOB_ID '
            'is set. Elsewhere, give a time such as "11h", or None.'
        )
    try:
        shown = subprocess.check_output(
            ["scontrol", "show", "job", job],
            env={**os.environ, "SLURM_TIME_FORMAT": "standard"},
            text=True,
            errors="replace",
            timeout=120,
        )
        (end,) = re.findall(r"\bEndTime=(\S+)", shown)[:1]
        return None if end == "Unknown" else datetime.fromisoformat(end).timestamp()
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise UsageError(
            f"scontrol did not give the end time of job {job}: {error}. "
            'Give stop_after a time such as "11h".'
        ) from None


def limit_ns(value: Duration | datetime | None, clock: Callable[[], float] | None) -> int:
    """From now. A time that has passed allows one step, and 0 is no limit."""
    if isinstance(value, datetime):
        end: float | None = value.timestamp()
    elif isinstance(value, str) and value.strip().lower() == "slurm":
        end = _slurm_end()
    else:
        return duration_ns("stop_after", value)
    return 0 if end is None else max(1, int(min(end - (clock or time.time)(), 9e9) * 1e9))
