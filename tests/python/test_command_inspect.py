"""waypost show and waypost diff."""

import argparse
import pickle
import random
import subprocess

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import waypost
from command_support import command, flip_last_byte, report


def by_name(items):
    return {item.pop("name"): item for item in items}


@pytest.fixture
def save(tmp_path):
    def save(name, tree):
        waypost.save(tmp_path / name, tree)
        return tmp_path / name

    return save


@pytest.fixture
def differences(save):
    def differences(a, b):
        found = report("diff", save("a", a), save("b", b), status=1)
        assert not found["identical"]
        return by_name(found["differences"])

    return differences


def test_show_gives_tensors_ties_and_values(save):
    weight = np.zeros((2, 3), np.float32)
    tree = {
        "model": {"in": weight, "out": weight},
        "config": {"lr": 0.1, "betas": (0.9, 0.99), "best": float("inf"), "name": "x", "no": None},
    }
    path = save("a", tree)
    shown = report("show", path)
    tensors = by_name(shown["tensors"])
    assert (tensors["model/in"]["dtype"], tensors["model/in"]["shape"]) == ("float32", [2, 3])
    assert [tensor["tied_to"] for tensor in tensors.values()] == [None, "model/in"]
    assert {value["name"]: value["value"] for value in shown["values"]} == {
        "config/lr": 0.1,
        "config/betas": [0.9, 0.99],
        "config/best": "Infinity",
        "config/name": "x",
        "config/no": None,
    }
    rows = [line.split() for line in command("show", path).stdout.splitlines()]
    assert ["model/in", "float32", "[2,", "3]", "24", "B"] in rows
    assert ["config/lr", "0.1"] in rows
    assert ["model", "2", "tensors,", "6", "elements,", "24", "B"] in rows


def test_long_values_are_cut_in_text_only(save):
    path = save("a", {"w": np.ones(1), "history": list(range(1000))})
    assert "... (1000 items)" in command("show", path).stdout
    assert report("show", path)["values"][0]["value"] == list(range(1000))


def test_stats_agree_with_numpy(save):
    draw = np.random.default_rng(0)
    tree = {
        "several pieces": draw.normal(size=2_500_003).astype(np.float32),
        "bfloat16": draw.normal(size=5000).astype(ml_dtypes.bfloat16),
        "integers": np.arange(-5, 3000, dtype=np.int16),
        "flags": np.array([True, False, True]),
        "complex": np.array([3 + 4j, 1j], np.complex64),
        "broken": np.array([1, np.nan, -np.inf, 3, np.nan]),
        "scalar": np.array(2.5),
    }
    path = save("a", {**tree, "empty": np.zeros((0, 3))})
    tensors = by_name(report("show", path, "--stats")["tensors"])
    for name, array in tree.items():
        numbers = (abs(array) if name == "complex" else array).astype(np.float64)
        finite = numbers[np.isfinite(numbers)]
        assert tensors[name]["stats"] == {
            "min": finite.min(),
            "max": finite.max(),
            "mean": pytest.approx(finite.mean()),
            "nan_count": np.isnan(numbers).sum(),
            "infinite_count": np.isinf(numbers).sum(),
        }
    assert tensors["empty"]["stats"]["mean"] is None
    assert "2 NaN  1 inf" in command("show", path, "--stats").stdout


def test_show_reads_tensor_data_only_for_stats(save):
    path = save("a", {"w": np.ones(1024, np.float32)})
    flip_last_byte(next(path.glob("*.safetensors")))
    command("show", path)
    assert "w is damaged" in command("show", path, "--stats", status=1).stderr


def test_filters_take_wildcards_and_branches(save):
    path = save("a", {"model": {"a[0]": np.ones(1), "b": np.ones(1)}, "models": np.ones(1)})

    def names(*words):
        return list(by_name(report("show", path, *words)["tensors"]))

    assert names("--only", "model") == names("--only", "model/") == ["model/a[0]", "model/b"]
    assert names("--only", "model/a[0]") == ["model/a[0]"]
    assert names("--only", "m*", "--skip", "*/?") == ["model/a[0]", "models"]
    assert "No name" in command("show", path, "--only", "absent", status=2).stderr
    assert "nothing to compare" in command("diff", path, path, "--skip", "*", status=2).stderr


def test_steps_of_a_run_can_be_picked(tmp_path):
    state = {"w": np.zeros(2)}
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        for _ in range(3):
            state["w"] += 1
            run.advance()
    assert report("show", tmp_path)["checkpoint"]["step"] == 3
    assert report("show", tmp_path, "--step", 2)["checkpoint"]["step"] == 2
    command("show", tmp_path, "--step", 9, status=3)
    assert "no rank 1" in command("show", tmp_path, "--rank", 1, status=2).stderr
    found = report("diff", tmp_path, tmp_path, "--step-a", 1, "--step-b", 3, status=1)
    assert by_name(found["differences"])["w"]["max_absolute"] == 2


def test_diff_ignores_steps_metrics_and_the_order_of_keys(tmp_path):
    for name, steps, keys in [("a", 1, "xy"), ("b", 2, "yx")]:
        with waypost.Run(tmp_path / name, {key: np.array([np.nan]) for key in keys}) as run:
            for _ in range(steps):
                run.advance(loss=steps)
    assert "identical" in command("diff", tmp_path / "a", tmp_path / "b").stdout


def test_diff_says_when_only_the_global_generators_differ(tmp_path):
    for name in "ab":
        random.random()
        with waypost.Run(tmp_path / name, {"w": np.ones(1)}) as run:
            run.save()
    text = command("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
    assert "Only the global generators differ" in text
    command("diff", tmp_path / "a", tmp_path / "b", "--skip", "__rng__")


def test_diff_measures_as_numpy_does(differences):
    a = np.random.default_rng(0).normal(size=2_500_003).astype(np.float32)
    b = a.copy()
    b[[0, 2_100_000, -1]] += np.float32([0.5, -2, 0.25])
    gaps = abs(a.astype(np.float64) - b)
    found = differences({"w": a, "same": a[:5]}, {"w": b, "same": a[:5]})
    assert list(found) == ["w"]
    assert (found["w"]["differing_count"], found["w"]["count"]) == (3, a.size)
    assert found["w"]["max_absolute"] == gaps.max()
    assert found["w"]["max_relative"] == (gaps / np.maximum(abs(a), abs(b))).max()


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([0.0], [-0.0], {"differing_count": 1, "max_absolute": 0}),
        ([1.0, 2.0], [np.nan, 2.5], {"differing_count": 2, "nan_count": 1, "max_absolute": 0.5}),
        ([1.0], [np.inf], {"max_absolute": "Infinity"}),
        ([2**62], [2**62 + 1], {"max_absolute": 1}),
        ([1 + 1j], [4 + 5j], {"max_absolute": 5}),
        (np.float32([1, 0.5]), np.float16([1, 0.5]), {"change": "dtype", "differing_count": 0}),
        (np.int8([1, 2]), np.complex64([1, 2 + 1j]), {"change": "dtype", "max_absolute": 1}),
        (np.ones((2, 3)), np.ones((3, 2)), {"change": "shape", "b": "float64 [3, 2]"}),
        (np.ones(0, np.int8), np.ones(0), {"change": "dtype"}),
    ],
)
def test_diff_sees_every_kind_of_change_in_a_tensor(differences, a, b, expected):
    assert expected.items() <= differences({"w": np.array(a)}, {"w": np.array(b)})["w"].items()


def test_diff_tells_values_apart(differences):
    w = np.ones(1)
    long = list(range(100))
    found = differences(
        {
            "w": w,
            "lr": 0.1,
            "n": 1,
            "long": long,
            "blob": bytes(40),
            "old": w,
            0: 1,
            "0": 2,
            "t": w,
        },
        {"w": w, "lr": 0.2, "n": 1.0, "long": [*long[:-1], 7], "blob": bytes(39) + b"\1"}
        | {"new": 5, 0: 1, "0": 3, "t": None},
    )
    assert {name: (item["change"], item["a"], item["b"]) for name, item in found.items()} == {
        "lr": ("value", "0.1", "0.2"),
        "n": ("value", "1", "1.0"),
        "long": ("value", "99 at item 99", "7 at item 99"),
        "blob": ("value", "0x00 at byte 39 of 40", "0x01 at byte 39 of 40"),
        "old": ("only_in_a", "float64 [1]", None),
        "new": ("only_in_b", None, "5"),
        "0": ("value", "2", "3"),
        "t": ("value", "float64 [1]", "None"),
    }


def test_diff_pairs_names_across_formats(save, tmp_path):
    w = np.arange(6, dtype=np.float32).reshape(2, 3)
    ours = save("a", {"model": {"w": w}, "epoch": 3})
    save_file({"model/w": w}, tmp_path / "b.safetensors")
    np.savez_compressed(tmp_path / "c.npz", **{"model/w": np.asfortranarray(w)})
    np.savez(tmp_path / "d.npz", **{"model/w": w + 1})
    assert "Left out: 1 value" in command("diff", ours, tmp_path / "b.safetensors").stdout
    command("diff", tmp_path / "b.safetensors", tmp_path / "c.npz")
    text = command("diff", tmp_path / "d.npz", ours, status=1).stdout
    assert "model/w  6 of 6 elements differ, by up to 1 " in text


def test_classes_of_pickled_objects_are_shown_and_compared(tmp_path):
    for name, options in [("a", argparse.Namespace(lr=1)), ("b", {"lr": 1})]:
        (tmp_path / name).write_bytes(pickle.dumps({"w": np.ones(1), "options": options}))
    assert 'options/__class__  "argparse.Namespace"' in command("show", tmp_path / "a").stdout
    found = report("diff", tmp_path / "a", tmp_path / "b", status=1)
    assert list(by_name(found["differences"])) == ["options/__class__"]


def test_diff_never_calls_damaged_data_identical(save):
    path = save("a", {"w": np.ones(1024, np.float32)})
    flip_last_byte(next(path.glob("*.safetensors")))
    assert "damaged" in report("diff", path, path, status=1)["error"]


@pytest.mark.parametrize("words", ["diff big.npy big.npy", "show --stats big.npy"])
def test_tensors_larger_than_memory_are_streamed(tmp_path, words):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float64, (48 << 20,))  # a sparse file
    capped = f"ulimit -d {192 << 10} && exec waypost {words}"
    subprocess.run(["bash", "-c", capped], cwd=tmp_path, check=True, capture_output=True)
