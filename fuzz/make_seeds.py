"""Writes the seeds of fuzz targets. Usage: make_seeds.py FOLDER TARGET...

All targets share one process, so that each framework is imported once.
"""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def write_seeds(target: str, folder: Path) -> None:
    seeds = runpy.run_path(str(HERE / "seeds" / f"{target}.py"))["seeds"]
    with tempfile.TemporaryDirectory() as scratch:
        inputs = list(seeds(Path(scratch)))
    if not inputs:
        sys.exit(f"fuzz/seeds/{target}.py made no seeds.")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, data in enumerate(inputs):
        (folder / f"{number:03}").write_bytes(data)


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # Seeds may use the package, and what the tests make their files with.
    sys.path[:0] = [str(HERE.parent / "python"), str(HERE.parent / "tests" / "python")]
    os.environ["PYTHONPATH"] = sys.path[0]
    for name in sys.argv[2:]:
        write_seeds(name, Path(sys.argv[1], name))
