"""The released interfaces do not change by accident, and the reference pages cover them.

To add something public, add the line that the failure shows to its file in tests/data/api.
"""

import inspect
import os
import re
import subprocess
from pathlib import Path

import numpy as np

import waypost
from api_surface import ROOT, c_functions, c_surface, command_surface, public_names, python_surface

BUILD = Path(os.environ.get("WAYPOST_BUILD", ROOT / "build")).resolve()
PINS = ROOT / "tests" / "data" / "api"


def assert_pinned(name, lines):
    pinned, actual = set((PINS / name).read_text().splitlines()), set(lines)
    gone, new = ("\n".join(sorted(each)) for each in (pinned - actual, actual - pinned))
    assert not gone, f"Users rely on these, which were removed or changed:\n{gone}\nNew:\n{new}"
    assert not new, f"If these are meant to be public, add them to {PINS / name}:\n{new}"


def test_c_prototypes_constants_and_fields_are_as_released(tmp_path):
    assert_pinned("c.txt", c_surface(tmp_path))


def test_the_library_exports_the_released_functions_and_nothing_else():
    listed = subprocess.check_output(["nm", "-D", "--defined-only", BUILD / "libwaypost.so"])
    exported = {line.split()[-1] for line in listed.decode().splitlines()}
    assert exported == set(re.findall(r"(wp_\w+)\(", (PINS / "c.txt").read_text()))


def test_python_names_and_signatures_are_as_released():
    assert_pinned("python.txt", python_surface())


def test_commands_and_flags_are_as_released():
    assert_pinned("command.txt", command_surface())


def named_in(page):
    spans = re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text())
    return set(re.findall(r"\w+", " ".join(spans)))


def test_the_c_page_names_every_function_and_no_other():
    named = named_in("c.md")
    assert c_functions().keys() - named == set()
    declared = set(re.findall(r"\w+", (ROOT / "include" / "waypost.h").read_text()))
    assert {name for name in named if name.lower().startswith("wp_")} - declared == set()


def test_the_python_page_names_every_public_name():
    names = {name for _, _, name in public_names()}
    for cls in (waypost.Run, waypost.Reader, waypost.Entry):
        names |= {name for name in vars(cls) if not name.startswith("_")}
    assert names - named_in("python.md") == set()


def test_the_python_page_gives_each_option_of_a_run_with_its_default():
    table = (ROOT / "docs" / "python.md").read_text().split("| Option |")[1].split("\n\n")[0]
    options = inspect.signature(waypost.Run).parameters.values()
    assert dict(re.findall(r"^\| `(\w+)` \| `(.*?)` \|", table, re.MULTILINE)) == {
        each.name: repr(each.default) for each in options if each.kind is each.KEYWORD_ONLY
    }


def test_the_c_pages_program_trains_and_resumes(tmp_path):
    source = re.search(r"```c\n(.*?)```", (ROOT / "docs" / "c.md").read_text(), re.DOTALL)[1]
    compiler = ["cc", "-x", "c", "-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include"]
    library = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lwaypost"]
    subprocess.run([*compiler, "-", *library], input=source, text=True, cwd=tmp_path, check=True)
    whole = subprocess.check_output(["./a.out"], cwd=tmp_path)
    folder = tmp_path / "runs" / "c"
    weights = waypost.load(folder)["weights"]
    assert (weights.sum(), weights[0]) == (1000, float(whole))

    waypost.checkpoints(folder)[-1].path.rename(tmp_path / "lost")
    assert subprocess.check_output(["./a.out"], cwd=tmp_path) == whole
    assert [checkpoint.step for checkpoint in waypost.checkpoints(folder)] == [800, 900, 1000]
    assert np.array_equal(waypost.load(folder)["weights"], weights)
