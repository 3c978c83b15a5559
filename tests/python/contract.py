"""Runs the C contract of a store on a URL that fsspec opens. Usage: contract.py URL"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

BUILD = Path(os.environ.get("WAYPOST_BUILD", Path(__file__).resolve().parents[2] / "build"))


def check_contract(url):
    result = subprocess.run([sys.executable, __file__, url], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "PASSED" in result.stderr


if __name__ == "__main__":
    (library,) = (BUILD / "tests" / "c").glob("stores_in_python*.so")
    sys.exit(ctypes.CDLL(library).run_contract_on(os.fsencode(sys.argv[1])))
