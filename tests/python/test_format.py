"""docs/format.md is enough to read a checkpoint: a reader written from it agrees with Waypost."""

import collections
import datetime
import math
import pathlib
import struct
import types

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import format_reader
import waypost
from format_reader import Checkpoint, Damage, Pairs, Tagged, Tensor

BUILDERS = {
    "OrderedDict": lambda value, _: collections.OrderedDict(value),
    "Counter": lambda value, _: collections.Counter(value),
    "defaultdict": lambda value, name: collections.defaultdict({"list": list}[name], value),
    "deque": collections.deque,
    "frozenset": lambda value, _: frozenset(value),
    "bytearray": lambda value, _: bytearray(value),
    "path": lambda value, _: pathlib.Path(value),
    "datetime": lambda value, _: datetime.datetime.fromisoformat(value),
    "timedelta": lambda value, _: datetime.timedelta(*value),
    "complex": lambda value, _: complex(*value),
    "range": lambda value, _: range(*value),
    "record": lambda value, _: types.SimpleNamespace(**value),
    "numpy.dtype": lambda value, _: np.dtype(value),
    "numpy.scalar": lambda value, dtype: np.frombuffer(value, dtype)[0],
    "numpy": lambda value, dtype: (
        value.view(dtype) if isinstance(dtype, list) else value.astype(dtype or value.dtype)
    ),
}


def build(node):
    match node:
        case Tagged():
            return BUILDERS[node.tag](build(node.value), build(node.detail))
        case Tensor():
            return np.frombuffer(node.data, node.dtype).reshape(node.shape)
        case Pairs(kind="set"):
            return set(map(build, node.items))
        case Pairs():
            return {build(key): build(value) for key, value in node.items}
        case list() | tuple():
            return type(node)(map(build, node))
    return node


def exact(value):
    """A form that is equal only for equal types and bits."""
    match value:
        case np.ndarray() | np.generic():
            plain = (value.dtype, value.shape, value.tobytes())
        case float():
            plain = struct.pack("d", value)
        case dict():
            plain = [(exact(key), exact(item)) for key, item in value.items()]
        case list() | tuple():
            plain = list(map(exact, value))
        case _:
            plain = value
    return type(value), plain


def assert_readers_agree(path, tree):
    waypost.save(path, tree)
    assert exact(build(Checkpoint(path).tree())) == exact(waypost.load(path)) == exact(tree)


TEXT = st.text(st.characters(exclude_categories=[]), max_size=5)
ATOMS = st.none() | st.booleans() | st.integers() | TEXT | st.binary(max_size=4)
KEYS = ATOMS | st.tuples(ATOMS, ATOMS) | st.sampled_from([0, "0", "a", "a/b", "b", "__metadata__"])
DTYPES = ["bool", "uint8", "int16", "uint32", "int64", "float16", "float64", "complex128", ">f4"]
ARRAYS = arrays(st.sampled_from(DTYPES), array_shapes(min_dims=0, min_side=0, max_side=3))
TREES = st.recursive(
    ATOMS | st.floats() | ARRAYS | ARRAYS.map(np.transpose) | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(tree=TREES)
def test_arbitrary_trees_read_the_same(tmp_path_factory, tree):
    assert_readers_agree(tmp_path_factory.mktemp("tree") / "c", [tree, np.arange(3)])


def test_tagged_values_read_the_same(tmp_path):
    tree = [
        collections.OrderedDict(b=np.ones(2), a=-0.0),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1e22, -(2**70), math.nan, "\0", "\ud800", "\n"]),
        collections.deque([1, 2], 3),
        frozenset([1, "a"]),
        bytearray(b"\0a"),
        pathlib.Path("a/b"),
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
        datetime.timedelta(1, 2, 3),
        1 - 2j,
        range(1, 9, 2),
        types.SimpleNamespace(rate=0.1),
        np.dtype("int8"),
        np.float32(0.1),
        np.array([(1, 2.0)], [("x", "<i4"), ("y", "<f8")]),
        np.array(["ab", "c"]),
        np.array([5], "M8[ns]"),
    ]
    assert_readers_agree(tmp_path / "c", tree)


def test_every_listed_dtype_reads_the_same(tmp_path):
    names = [*format_reader.HEADER_DTYPES, "complex128", "float8_e4m3", "float8_e3m4"]
    tree = {name: np.arange(1, 4).astype(getattr(ml_dtypes, name, name)) for name in names}
    assert_readers_agree(tmp_path / "c", tree)


def test_names_follow_the_documented_rule(tmp_path):
    tied = np.zeros(1)
    tree = {0: np.ones(1), "0": np.ones(2), "0~2": np.ones(3), "__metadata__": np.ones(4)}
    tree |= {"a/b": np.ones(5), "a": {"b": np.ones(6)}, b"a": np.ones(7), "\0": np.ones(8)}
    waypost.save(tmp_path / "c", tree | {"x": tied, "y": tied})
    checkpoint = Checkpoint(tmp_path / "c")
    sizes = {name: checkpoint.tensor(name).shape[0] for name in checkpoint.pieces}
    names = ["0~3", "0", "0~2", "__metadata__~2", "a/b~2", "a/b", "61", "\\x00"]
    assert sizes == {name: size for size, name in enumerate(names, 1)} | {"x": 1}


def test_a_run_reads_the_same_with_its_links_and_notes(tmp_path):
    state = {"frozen": np.arange(700_000.0), "moving": np.zeros(3)}
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        for _ in range(4):
            state["moving"] += 1
            run.advance(loss=math.inf, rate=0.5)
        run.restore(2)
        run.advance(rate=0.1)
    listed = waypost.checkpoints(tmp_path)
    waypost.annotate(listed[0], rate=0.25)
    waypost.pin(listed[1])
    folders = format_reader.committed(tmp_path)
    assert folders == [each.path for each in listed]
    for folder, expected in zip(folders, waypost.checkpoints(tmp_path), strict=True):
        checkpoint = Checkpoint(folder)
        assert checkpoint.summary["step"] == expected.step
        assert (checkpoint.metrics, checkpoint.pinned) == (expected.metrics, expected.pinned)
        entries = dict(checkpoint.tree().items)
        del entries["__rng__"]
        assert exact({k: build(v) for k, v in entries.items()}) == exact(waypost.load(folder))
    assert checkpoint.summary["parent"] == 2
    assert any(file["linked"] for file in checkpoint.parts[0]["files"])


@pytest.mark.parametrize("name", ["manifest.json", "data-00001.safetensors"])
@pytest.mark.parametrize("position", [60, -2])
def test_both_readers_notice_a_flipped_bit(tmp_path, name, position):
    waypost.save(tmp_path / "c", {"a": np.arange(200_000.0)})
    data = bytearray((tmp_path / "c" / name).read_bytes())
    data[position] ^= 1
    (tmp_path / "c" / name).write_bytes(data)
    with pytest.raises(Damage):
        Checkpoint(tmp_path / "c")
    with pytest.raises(waypost.CorruptError):
        waypost.load(tmp_path / "c")
