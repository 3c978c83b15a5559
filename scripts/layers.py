"""Checks the C code's layers, by the symbols in a build's object files and by includes.

A folder of src/ may use only those before it in LAYERS, the first few use no system service, and
no files use each other in a circle. Usage: layers.py BUILD
"""

import graphlib
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PURE = ["base", "format", "policy", "order", "names"]
LAYERS = [*PURE, "os", "s3", "store", "checkpoint", "source", "load", "ranks", "run", "tools"]
SERVICES = re.compile(r"f?open(64)?|p?read(64)?|p?write(64)?|time|clock_gettime|pthread_create")

Uses = dict[Path, dict[Path, str]]


def object_files(build: Path) -> dict[Path, Path]:
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve().relative_to(ROOT)
        output = re.search(r" -o (\S+)", entry["command"])
        if output and source.parts[0] in ("src", "cli", "python"):
            objects[source] = Path(entry["directory"], output[1])
    return objects


def symbols(path: Path, which: str) -> list[str]:
    command = ["nm", "--extern-only", "--format=just-symbols", which, str(path)]
    return subprocess.check_output(command, text=True).split()


def layer(source: Path) -> int:
    return LAYERS.index(source.parts[1]) if source.parts[0] == "src" else len(LAYERS)


def faults(build: Path) -> Iterator[str]:
    objects = object_files(build)
    homes = {
        name: source for source, path in objects.items() for name in symbols(path, "--defined-only")
    }
    uses: Uses = {}
    for source, path in objects.items():
        needed = symbols(path, "--undefined-only")
        uses[source] = {homes[name]: name for name in needed if name in homes}
        if layer(source) < len(PURE):
            yield from (f"{source} calls {name}." for name in needed if SERVICES.fullmatch(name))
    for source, used in uses.items():
        for home, name in used.items():
            if layer(home) > layer(source):
                yield f"{source} uses {name} of {home}, a later layer."
    for path in ROOT.glob("src/**/*.[ch]"):
        for header in re.findall(r'#include "(\w+/.+)"', path.read_text()):
            if layer(Path("src", header)) > layer(path.relative_to(ROOT)):
                yield f"{path.relative_to(ROOT)} includes {header}, a later layer."
    yield from circles(uses)


def circles(uses: Uses) -> Iterator[str]:
    while True:
        try:
            graphlib.TopologicalSorter(uses).prepare()
            return
        except graphlib.CycleError as error:
            ring = error.args[1][::-1]
        steps = [f"{a} ({uses[a][b]})" for a, b in itertools.pairwise(ring)]
        yield f"A circle: {' -> '.join(steps)} -> {ring[0]}"
        del uses[ring[0]][ring[1]]


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
