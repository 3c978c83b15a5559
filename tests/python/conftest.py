"""Points every test, and every process that a test starts, at the development build."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WAYPOST_BUILD", ROOT / "build"))

os.environ["PATH"] = os.pathsep.join([str(BUILD), os.environ["PATH"]])
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "python"), str(ROOT / "tests" / "python")])
os.environ.setdefault("OMP_NUM_THREADS", "1")
