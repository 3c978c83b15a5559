"""Checkpoints that TensorFlow writes, against what its own reader gives."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

import waypost
from foreign_files import describe, read_all, save_slices

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def read_with(tf, prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    found = {}
    for name, dtype in reader.get_variable_to_dtype_map().items():
        value = reader.get_tensor(name)
        if dtype == tf.string:
            strings = np.array(value, object)
            found[name] = ("string", strings.shape, b"".join(strings.flat))
        else:
            found |= describe({name: value})
    return found


def save_with_saver(tf, prefix, build, **options):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        build(v1)
        session.run(v1.global_variables_initializer())
        v1.train.Saver(**options).save(session, str(prefix))


def two_variables(v1):
    v1.get_variable("v2", [2, 3])
    v1.get_variable("a/b", [4])


def test_a_saver_checkpoint_from_any_of_its_paths_after_a_move(tf, tmp_path):
    save_with_saver(tf, tmp_path / "before" / "mödel", two_variables)
    expected = read_with(tf, tmp_path / "before")
    folder = (tmp_path / "before").rename(tmp_path / "after")
    assert "before" in (folder / "checkpoint").read_text()
    paths = [folder, folder / "mödel", *folder.iterdir()]
    assert [read_all(path) for path in paths] == [expected] * 6
    assert set(expected) == {"v2", "a/b"}


def test_a_save_with_no_variables_is_explained(tf, tmp_path):
    save_with_saver(tf, tmp_path / "model", lambda v1: None, allow_empty=True)
    for path in (tmp_path, tmp_path / "model", tmp_path / "model.meta"):
        with pytest.raises(waypost.Error, match=r"model\.meta is only a graph.*held no variables"):
            waypost.open(path)


def test_the_format_before_bundles_is_explained(tf, tmp_path):
    save_with_saver(tf, tmp_path / "model", two_variables, write_version=1)
    for path in (tmp_path, tmp_path / "model"):
        with pytest.raises(waypost.UnsupportedError, match="Saver V1"):
            waypost.open(path)


def test_every_dtype(tf, tmp_path):
    names = "float16 bfloat16 float32 float64 complex64 complex128 bool int8 int16 int32 int64"
    names += " uint8 uint16 uint32 uint64"
    values = {name: tf.cast([[0, 1, 2], [3, 4, 100]], name) for name in names.split()}
    values |= {"scalar": 1.5, "empty": tf.zeros((0, 2)), "no_words": tf.zeros((0,), tf.string)}
    values |= {"words": [["", "é"], ["x" * 20000, "\0"]], "blank": ""}
    save_slices(tmp_path / "model", [(name, "", value) for name, value in values.items()])
    assert read_all(tmp_path) == read_with(tf, tmp_path / "model")


def test_an_index_of_several_blocks(tf, tmp_path):
    variables = [(f"{number}{'x' * 1000}", "", number) for number in range(600)]
    save_slices(tmp_path / "model", variables)
    assert (tmp_path / "model.index").stat().st_size > 2 * 256 * 1024
    assert read_all(tmp_path) == read_with(tf, tmp_path / "model")


def test_a_saved_model_and_a_manager_folder(tf, tmp_path):
    module = tf.Module()
    module.weights = {"a/b": tf.Variable([1.0, 2.0])}
    tf.saved_model.save(module, str(tmp_path / "saved"))
    expected = read_with(tf, tmp_path / "saved/variables/variables")
    for path in ("saved", "saved/saved_model.pb", "saved/variables"):
        assert read_all(tmp_path / path) == expected
    shutil.rmtree(tmp_path / "saved/variables")
    with pytest.raises(waypost.Error, match=r"variables\.index is missing"):
        waypost.open(tmp_path / "saved")

    manager = tf.train.CheckpointManager(tf.train.Checkpoint(module), tmp_path / "run", 5)
    manager.save(checkpoint_number=9)
    module.weights["a/b"].assign([3.0, 4.0])
    assert read_with(tf, manager.save(checkpoint_number=2)) == read_all(tmp_path / "run")


def test_an_iterators_state_is_opaque_and_verified(tf, tmp_path):
    tf.train.Checkpoint(data=iter(tf.data.Dataset.range(5))).write(str(tmp_path / "model"))
    dtype, _, stored = read_all(tmp_path)["data/.ATTRIBUTES/ITERATOR_STATE"]
    assert dtype == "variant"
    file = tmp_path / "model.data-00000-of-00001"
    assert stored in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(stored, stored.replace(b"Iterator", b"iterator")))
    with pytest.raises(waypost.CorruptError, match="ITERATOR_STATE is damaged"):
        read_all(tmp_path)


def cut(name, value, *edges):
    """The slices of a grid. None leaves an axis whole."""
    axes = [list(itertools.pairwise(at)) if at else [None] for at in edges]
    for box in reversed(list(itertools.product(*axes))):
        place = ":".join(f"{span[0]},{span[1] - span[0]}" if span else "-" for span in box)
        part = value[tuple(slice(*span or [None]) for span in box)]
        yield name, f"{' '.join(map(str, value.shape))} {place}", part


@pytest.mark.parametrize(
    "edges",
    [
        ([0, 2, 5], None, None),
        (None, [0, 63, 64, 70], None),
        (None, None, [0, 1, 8191, 8192, 9001]),
        ([0, 4, 5], [0, 1, 70], [0, 5000, 9001]),
    ],
)
def test_slices_along_any_axis_are_joined_also_when_streamed(tmp_path, edges):
    value = np.arange(5 * 70 * 9001, dtype="i4").reshape(5, 70, 9001)
    save_slices(tmp_path / "model", cut("v", value, *edges))
    assert read_all(tmp_path / "model") == describe({"v": value})
    np.savez(tmp_path / "expected.npz", v=value)
    diff = subprocess.run(["waypost", "diff", tmp_path / "model", tmp_path / "expected.npz"])
    assert diff.returncode == 0


def test_strings_are_joined_by_rows_only(tmp_path):
    words = np.array([[b"a", b"bc"], [b"", b""], [b"def", b"g"]], object)
    save_slices(tmp_path / "rows", cut("v", words, [0, 1, 2, 3], None))
    assert read_all(tmp_path / "rows") == {"v": ("string", (3, 2), b"abcdefg")}
    save_slices(tmp_path / "columns", cut("v", words, None, [0, 1, 2]))
    with pytest.raises(waypost.UnsupportedError, match="inner axis"):
        waypost.open(tmp_path / "columns")


def test_slices_in_several_data_files(tf, tmp_path):
    checkpoint = tf.train.Checkpoint(v=tf.Variable(np.arange(6000.0).reshape(20, 300)))
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=10000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    prefix = checkpoint.write(str(tmp_path / "model"), options)
    assert len(list(tmp_path.glob("*.data-*"))) > 4
    assert read_all(tmp_path) == read_with(tf, prefix)


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    grid = np.arange(6, dtype="i2").reshape(2, 3)
    variables = [("plain", "", [1.5, 2.5]), ("words", "", ["a", "bc"])]
    save_slices(tmp_path / "model", [*variables, *cut("grid", grid, None, [0, 1, 3])])
    expected = read_all(tmp_path)
    for file in tmp_path.iterdir():
        whole = file.read_bytes()
        for at in range(len(whole)):
            file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
            in_padding = file.suffix == ".index" and len(whole) - 44 <= at < len(whole) - 8
            try:
                assert read_all(tmp_path) == expected
                assert in_padding
            except waypost.CorruptError:
                pass
        file.write_bytes(whole)


def test_damage_late_in_a_large_variable_fails_a_streamed_read(tmp_path):
    save_slices(tmp_path / "model", [("large", "", np.zeros(40 << 20, "u1"))])
    with (tmp_path / "model.data-00000-of-00001").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\1")
    waypost.open(tmp_path).close()
    done = subprocess.run(["waypost", "verify", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert "large is damaged" in done.stdout + done.stderr
