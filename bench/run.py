"""Runs every Python benchmark, each in a process of its own. docs/performance.md has the method."""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
BENCHMARKS = [
    ["peers.py", "--chart", HERE.parent / "build" / "performance.svg"],
    ["costs.py"],
    ["buffers.py"],
    ["search.py"],
    ["journal.py"],
    ["loader.py"],
    ["foreign.py"],
    ["scale.py"],
    ["ranks.py"],
    ["transfers.py"],
]

for script, *options in BENCHMARKS:
    print(f"\n==> bench/{script}", flush=True)
    subprocess.run([sys.executable, HERE / script, *options], check=True)
