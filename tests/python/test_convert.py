"""`waypost convert` and `waypost match`, checked with the libraries that own the formats."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

NUMPY_DTYPES = ["bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "complex64"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def waypost(*words, status=0):
    result = subprocess.run(["waypost", *words], capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def assert_same(got, expected):
    assert set(got) == set(expected)
    for name, value in expected.items():
        torch.testing.assert_close(got[name], value, rtol=0, atol=0, msg=name)


def training_checkpoint():
    torch.manual_seed(0)
    model = {"module.fc.weight": torch.randn(3, 4), "module.steps": torch.tensor(7)}
    torch.save({"model": model, "moments": [torch.randn(2)], "epoch": 3}, "best.pt")
    return model


def test_arrays_survive_a_tour_of_all_formats():
    values = np.random.default_rng(0).uniform(0, 99, (3, 5))
    arrays = {name: values.astype(name) for name in NUMPY_DTYPES}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3)), "é/a b": np.arange(3)}
    arrays |= {"fortran": np.asfortranarray(values)}
    np.savez_compressed("start.npz", **arrays)

    waypost("convert", "start.npz", "checkpoint")
    waypost("convert", "checkpoint", "deep/er/middle.safetensors")
    waypost("convert", "deep/er/middle.safetensors", "end.npz")

    with zipfile.ZipFile("end.npz") as archive:
        assert archive.testzip() is None
    for got in (safetensors.numpy.load_file("deep/er/middle.safetensors"), np.load("end.npz")):
        assert set(got) == set(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(got[name], array, strict=True)


def test_more_arrays_than_a_plain_zip_can_count():
    safetensors.numpy.save_file({f"a{i}": np.array(i) for i in range(66_000)}, "many.safetensors")
    waypost("convert", "many.safetensors", "many.npz")
    with np.load("many.npz") as got:
        assert len(got) == 66_000
        assert got["a65999"] == 65_999


@pytest.mark.parametrize("through", [None, "checkpoint"])
def test_rules_pick_rename_turn_and_cast(through):
    kernel = torch.randn(2, 3, 4, 5)
    model = training_checkpoint() | {"module.kernel": kernel, "module.junk": torch.ones(1)}
    torch.save({"model": model, "other": torch.ones(1)}, "best.pt")
    rules = ["--subtree", "model", "--skip", "*.junk", "--rename", "module.*=*"]
    rules += ["--transpose", "*.weight", "--permute", "*.kernel=3,2,0,1", "--cast", "bfloat16"]

    waypost("convert", "best.pt", through or "out.safetensors", *rules)
    if through:
        waypost("convert", through, "out.safetensors")

    expected = {
        "fc.weight": model["module.fc.weight"].T.bfloat16(),
        "kernel": kernel.permute(3, 2, 0, 1).bfloat16(),
        "steps": torch.tensor(7),
    }
    assert_same(safetensors.torch.load_file("out.safetensors"), expected)


def test_shards_come_with_the_index_and_leave_other_files_alone(tmp_path):
    tensors = {f"t{i}": torch.randn(size) for i, size in enumerate([100, 100, 900, 100])}
    torch.save(tensors, "best.pt")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("{}")

    waypost("convert", "best.pt", "out", "--shard-size", "1kB")

    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    shards = [f"model-0000{n}-of-00003.safetensors" for n in (1, 1, 2, 3)]
    assert index["weight_map"] == dict(zip(tensors, shards, strict=True))
    assert index["metadata"] == {"total_size": 4800}
    assert len(list((tmp_path / "out").iterdir())) == 5
    for name, shard in index["weight_map"].items():
        with safetensors.safe_open(f"out/{shard}", "pt") as file:
            assert file.metadata() == {"format": "pt"}
            assert torch.equal(file.get_tensor(name), tensors[name])
    again = waypost("convert", "best.pt", "out", "--shard-size", "1kB", "--force", status=3)
    assert "already holds a model" in again


@pytest.mark.parametrize("words", ["out.safetensors", "out.npz", "out", "out --shard-size 1MB"])
def test_nothing_is_overwritten_unasked(words):
    def stored():
        waypost("convert", words.split()[0], "seen.npz", "--force")
        return dict(np.load("seen.npz"))

    np.savez("old.npz", old=1)
    np.savez("new.npz", new=2)
    waypost("convert", "old.npz", *words.split())
    assert "--force" in waypost("convert", "new.npz", *words.split(), status=3)
    assert stored() == {"old": 1}
    waypost("convert", "new.npz", *words.split(), "--force")
    assert stored() == {"new": 2}


def test_force_spares_a_folder_of_other_things(tmp_path):
    training_checkpoint()
    for folder in ("thesis", "thesis.npz"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "draft.txt").write_text("mine")
        waypost("convert", "best.pt", folder, "--force", status=3)
        assert (tmp_path / folder / "draft.txt").read_text() == "mine"


def test_what_a_format_drops_is_reported():
    weight = torch.ones(2)
    torch.save({"wte": weight, "head": weight, "epoch": 3}, "best.pt")
    values, ties = json.loads(waypost("convert", "best.pt", "out.npz", "--json"))["warnings"]
    assert "epoch" in values
    assert "head got a copy" in ties
    assert json.loads(waypost("convert", "best.pt", "out", "--json"))["warnings"] == []


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("out.npz", 3, "w is bfloat16, which npz cannot hold"),
        ("out.safetensors --rename w=__metadata__", 3, "reserved"),
        ("out.npz --cast float32 --rename w=../w", 3, "outside the folder"),
        ("out.safetensors --only nope", 3, "matches nothing"),
        ("out.safetensors --skip *", 3, "no tensor that the filters leave"),
        ("out.pt", 2, ".safetensors or .npz"),
        ("out.npz --shard-size 1GB", 2, "Name the folder"),
        ("out --rename w", 2, "FROM=TO"),
        ("out --cast half-ish", 2, "a dtype such as"),
        ("out --permute w=1,x", 2, "PATTERN=AXES"),
        ("out --rules absent.txt", 3, "absent.txt"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(tmp_path, words, status, message):
    torch.save({"w": torch.ones(2, dtype=torch.bfloat16)}, "best.pt")
    assert message in waypost("convert", "best.pt", *words.split(), status=status)
    assert [path.name for path in tmp_path.iterdir()] == ["best.pt"]


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz", "out"])
def test_damage_in_the_source_is_not_passed_on(tmp_path, name):
    torch.save({"a": torch.ones(9), "w": torch.ones(10_000)}, "best.pt")
    data = bytearray((tmp_path / "best.pt").read_bytes())
    data[20_000] ^= 1
    (tmp_path / "best.pt").write_bytes(data)
    assert "overwritten" not in waypost("convert", "best.pt", name, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["best.pt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.safetensors", "out.npz", "out"])
def test_one_huge_tensor_streams(tmp_path, name):
    source = np.lib.format.open_memmap("huge.npy", "w+", np.float32, (9000, 8000))
    source[::97, ::89] = np.random.default_rng(0).random(source[::97, ::89].shape)
    source.flush()
    # A child starts with its parent's peak, so a small process stands between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = ["waypost", "convert", "huge.npy", name, "--transpose", "*", "--rename", "*=w"]
    output = subprocess.check_output([sys.executable, "-c", measure, *command], text=True)

    assert int(output.split()[-1]) * 1024 < 256 * 2**20 < source.nbytes
    if name == "out.npz":
        got = np.load(name)["w"]
    else:
        got = safetensors.numpy.load_file(next(tmp_path.rglob("*.safetensors")))["w"]
    assert np.array_equal(got.T, source)
    for path in tmp_path.rglob("*.*"):
        path.unlink()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_output_of_match_is_a_rule_file_for_convert(tmp_path, encoding):
    model = training_checkpoint()
    fresh = {"net.weight": torch.zeros(4, 3).half(), "steps": torch.tensor(0), "new": torch.ones(9)}
    safetensors.torch.save_file(fresh, "fresh.safetensors")

    rules = waypost("match", "best.pt", "fresh.safetensors")
    (tmp_path / "rules.txt").write_text(rules, encoding=encoding, newline="\r\n")
    waypost("convert", "best.pt", "out.safetensors", "--rules", "rules.txt")

    expected = {"net.weight": model["module.fc.weight"].T.half(), "steps": torch.tensor(7)}
    assert_same(safetensors.torch.load_file("out.safetensors"), expected)
    assert "2 loaded, 1 missing" in rules
    report = json.loads(waypost("match", "best.pt", "fresh.safetensors", "--json"))
    assert {"result": "missing", "source": None, "target": "new"} in report["pairs"]
    assert report["python"].startswith('subtree="model", rename=')


def test_match_says_when_there_is_nothing_to_propose():
    np.savez("a.npz", a=np.ones(2))
    np.savez("b.npz", b=np.ones(3))
    assert "fits already" in waypost("match", "a.npz", "a.npz")
    assert "no rule" in waypost("match", "a.npz", "b.npz", status=1)


@pytest.mark.parametrize(
    ("name", "cause"), [("s3://bucket/out.npz", "is a URL"), ("out.pth.tar", "Cannot write")]
)
def test_a_destination_is_not_taken_for_a_folder_that_nobody_meant(tmp_path, name, cause):
    training_checkpoint()
    assert cause in waypost("convert", "best.pt", name, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["best.pt"]


@pytest.mark.parametrize("destination", ["out.safetensors", "out"])
def test_metadata_that_is_left_out_gets_a_warning(destination):
    tensors = {"w": np.ones(2)}
    safetensors.numpy.save_file(tensors, "a.safetensors", {"format": "pt", "alpha": "16"})
    safetensors.numpy.save_file(tensors, "b.safetensors", {"format": "pt"})
    assert "such as alpha, was left out" in waypost("convert", "a.safetensors", destination)
    assert "left out" not in waypost("convert", "b.safetensors", destination, "--force")
