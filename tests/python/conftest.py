"""Points every test, and every process that a test starts, at the development build."""

import os
from pathlib import Path

import corpus

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WAYPOST_BUILD", ROOT / "build"))
PACKAGES = os.environ.get("WAYPOST_PACKAGES", str(ROOT / "python"))

os.environ["PATH"] = os.pathsep.join([str(BUILD), os.environ["PATH"]])
os.environ["PYTHONPATH"] = os.pathsep.join([PACKAGES, str(ROOT / "tests" / "python")])
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # botocore would ask for this machine's role


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", [])
    if not corpus.CASES and any("test_corpus.py" in report.nodeid for report in passed):
        terminalreporter.write_line(
            f"No corpus of public files is at {corpus.FOLDER} ($WAYPOST_CORPUS). "
            "The readers were tested only on files that the tests write."
        )
