"""Every command and option reads a pattern in the same way."""

import json

import numpy as np
import pytest

import waypost
from command_support import command

MODEL = ["model/fc.bias", "model/fc.weight"]
SELECTIONS = {
    "model": MODEL,
    "re:model.*": [*MODEL, "model2/w"],
    "mod?l": MODEL,
    "*.[a-c]ias": MODEL[:1],
    "model/fc.weight": MODEL[1:],
}


def state(value):
    return {
        "model": {"fc.bias": np.full(2, value), "fc.weight": np.full(2, value)},
        "model2": {"w": np.full(2, value)},
        "other": np.full(2, value),
    }


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with waypost.Run("run", state(1.0)) as run:
        run.advance()


@pytest.mark.parametrize(("pattern", "names"), SELECTIONS.items())
def test_a_filter_takes_the_same_names_everywhere(pattern, names):
    shown = json.loads(command("show", "run", "--only", pattern, "--json").stdout)
    assert [each["name"] for each in shown["tensors"]] == names
    command("convert", "run", "out.npz", "--only", pattern)
    assert sorted(np.load("out.npz")) == names
    waypost.save("zeros", state(0.0))
    found = json.loads(
        command("diff", "run", "zeros", "--only", pattern, "--json", status=1).stdout
    )
    assert [each["name"] for each in found["differences"]] == names
    assert waypost.load_into(state(0.0), "run", only=pattern, strict=False).loaded == names


@pytest.mark.parametrize(
    ("pattern", "restored"),
    [("model", [0, 1, 1]), ("model*", [0, 0, 1]), (r"re:.*\d", [1, 0, 1])],
)
def test_fresh_takes_patterns_of_entries(pattern, restored):
    new = state(0.0)
    with waypost.Run("run", new, fresh=pattern):
        assert [new["model"]["fc.bias"][0], new["model2"]["w"][0], new["other"][0]] == restored


def test_optional_takes_patterns_of_entries():
    new = {"other": np.zeros(2), "model3": np.zeros(2)}
    with pytest.raises(waypost.MismatchError, match="model2"):
        waypost.Run("run", new, optional=["model", "model3"])
    with waypost.Run("run", new, optional="model*"):
        assert new["other"].all()


def test_an_entrys_own_name_stands_for_it_alone():
    with waypost.Run("stars", {"a*": np.ones(1), "ab": np.ones(1)}) as run:
        run.advance()
    new = {"a*": np.zeros(1), "ab": np.zeros(1)}
    with waypost.Run("stars", new, fresh="a*"):
        assert (new["a*"][0], new["ab"][0]) == (0, 1)


@pytest.mark.parametrize("option", ["fresh", "optional", "inexact"])
def test_a_malformed_pattern_is_refused_before_training(option):
    with pytest.raises(waypost.UsageError, match=r"re:\("):
        waypost.Run("new", state(0.0), **{option: "re:("})


def test_a_runs_own_branches_are_shown_and_converted_but_not_matched():
    own = {"__rng__": {"python": 1}, "__attributes__": {"model": {"seen": np.ones(2)}}}
    waypost.save("full", state(1.0) | own)
    waypost.save("bare", state(1.0))
    command("convert", "full", "copy")
    command("diff", "full", "copy")
    for key in own:
        assert key in command("show", "copy").stdout
        assert key in command("diff", "full", "bare", status=1).stdout
        for sides in ("full", "bare"), ("bare", "full"):
            assert key not in command("match", *sides, "--all").stdout
