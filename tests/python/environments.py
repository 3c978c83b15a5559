"""The Python environments that tests run in."""

import sys
from pathlib import Path

from conftest import BUILD


def python_of(releases):
    """For "newest", or the name of a file in requirements/ that begins with "oldest"."""
    python = Path(sys.executable) if releases == "newest" else BUILD / releases / "bin" / "python"
    assert python.exists(), f"There is no {python}. Run scripts/setup.sh oldest."
    return python
