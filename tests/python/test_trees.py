"""save, load and open keep every type and every bit."""

import argparse
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import waypost
from exactness import bits, flip_bit, run_script

Pair = namedtuple("Pair", "left right")
ANCHOR = np.arange(3.0)
TORCH_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.uint64, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
]


def random_tensor(dtype, shape, seed=0):
    size = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng(seed).integers(0, 2 if dtype is torch.bool else 256, size + 16)
    return torch.from_numpy(data.astype(np.uint8))[:size].view(dtype).reshape(shape)


shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
arrays = hnp.arrays(hnp.scalar_dtypes() | hnp.unicode_string_dtypes(max_len=3), shapes)
tensors = st.builds(random_tensor, st.sampled_from(TORCH_DTYPES), shapes, st.integers(0, 9))
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.text(st.characters()),
    st.binary(),
    st.sampled_from(["0", 0, "a", "a/b", "b", "__metadata__", "", "0~2"]),
)
keys = st.recursive(scalars, lambda inner: st.tuples(inner, inner), max_leaves=3)
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.sets(keys, max_size=3),
    st.frozensets(keys, max_size=3),
    hnp.floating_dtypes(endianness="=").flatmap(hnp.from_dtype),
    hnp.integer_dtypes(endianness="=").flatmap(hnp.from_dtype),
    arrays,
    arrays.map(lambda array: array.T),
    arrays.map(lambda array: array[::-2] if array.ndim else array),
    tensors,
    tensors.map(lambda tensor: tensor.permute(list(reversed(range(tensor.dim()))))),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.builds(Pair, inner, inner),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4).map(OrderedDict),
    ),
    max_leaves=12,
)


@settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(tree=trees)
def test_any_tree_comes_back_with_its_types(tmp_path, tree):
    waypost.save(tmp_path / "tree", [tree, ANCHOR])
    assert bits(waypost.load(tmp_path / "tree")) == bits([tree, ANCHOR])


class Phase(enum.Enum):
    WARM = "warm"


def test_standard_types_come_back(tmp_path):
    tree = {
        "anchor": ANCHOR,
        "containers": [Counter(a=2), deque([1, 2], maxlen=5), defaultdict(list, a=[1])],
        "values": [Path("a/b"), range(1, 9, 2), bytearray(b"x"), Phase.WARM, "\ud800\0"],
        "times": [datetime(2020, 1, 2, 3, 4, 5, 6), timedelta(days=-1, microseconds=3)],
        "arguments": argparse.Namespace(lr=0.1),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")],
        "numpy": [np.dtype("int16"), ml_dtypes.bfloat16(1.5), np.bool_(True), np.str_("")],
        "small floats": [np.ones(3, ml_dtypes.float8_e3m4), np.ones(3, ml_dtypes.int4)],
        "records": np.array([(1, 2.5)], dtype=[("a", "i2"), ("b", ">f8")]),
    }
    waypost.save(tmp_path / "tree", tree)
    loaded = waypost.load(tmp_path / "tree")
    assert bits(loaded) == bits(tree)
    assert loaded["containers"][1].maxlen == 5
    assert loaded["containers"][2].default_factory is list


def test_keys_keep_their_order_and_colliding_paths_get_distinct_names(tmp_path):
    tree = {0: ANCHOR + 1, "0": ANCHOR + 2, "a/b": ANCHOR + 3, "a": {"b": ANCHOR + 4}}
    tree |= {"__metadata__": ANCHOR + 5, "0~2": ANCHOR + 6}
    names = []
    for order in (tree, dict(reversed(tree.items()))):
        waypost.save(tmp_path / "tree", order)
        assert list(waypost.load(tmp_path / "tree")) == list(order)
        with waypost.open(tmp_path / "tree") as file:
            names.append({name: file[name].numpy()[0] for name in file})
    assert names[0] == names[1]
    assert names[0] == {"0": 2, "0~3": 1, "a/b": 4, "a/b~2": 3, "__metadata__~2": 5, "0~2": 6}


def test_safetensors_reads_the_same_values_from_the_data_files(tmp_path):
    tree = {str(dtype): random_tensor(dtype, (3, 5)) for dtype in TORCH_DTYPES}
    tree["channels last"] = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tree |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3), "é\n": torch.randn(1 << 19)}
    waypost.save(tmp_path / "tree", tree)
    found = {}
    for file in (tmp_path / "tree").glob("*.safetensors"):
        assert (8 + int.from_bytes(file.read_bytes()[:8], "little")) % 4096 == 0
        found |= safetensors.torch.load_file(file)
    tree["torch.complex128"] = tree["torch.complex128"].view(torch.uint8).flatten()
    assert bits(found) == bits(tree)


def test_ties_and_memory_order_come_back(tmp_path):
    weight = torch.randn(1 << 18)
    kernel = torch.randn(4, 3, 1, 1).to(memory_format=torch.channels_last)
    tree = {"a": weight, "b": weight, "kernel": kernel, "f": np.ones((2, 3, 4), order="F")}
    waypost.save(tmp_path / "tree", tree)
    loaded = waypost.load(tmp_path / "tree")
    assert loaded["a"] is loaded["b"]
    assert waypost.checkpoints(tmp_path / "tree")[0].size_bytes < 1.1 * weight.nbytes
    assert loaded["kernel"].stride() == kernel.stride()
    assert loaded["f"].strides == tree["f"].strides


def test_views_are_saved_as_their_values(tmp_path):
    number = torch.randn(4, dtype=torch.complex64)
    tree = [number.conj(), number.conj().imag, torch.ones(1).expand(5, 2), torch.arange(9)[2::3]]
    tree += [torch.eye(3).to_sparse(), torch.randn(700, 1300).T, torch.ones(2, requires_grad=True)]
    waypost.save(tmp_path / "tree", tree)
    expected = [tensor.resolve_neg() for tensor in tree]
    assert bits(waypost.load(tmp_path / "tree")) == bits(expected)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: random.Random(1), lambda g: g.gauss()),
        (lambda: np.random.RandomState(1), lambda g: g.normal()),
        (lambda: np.random.default_rng(1), lambda g: (g.random(), g.spawn(1)[0].random())),
        (lambda: np.random.Generator(np.random.Philox(1)), lambda g: g.random(dtype="f")),
        (lambda: np.random.MT19937(1), lambda g: g.random_raw()),
        (torch.Generator, lambda g: torch.randn(1, generator=g).item()),
    ],
)
def test_generators_go_on_where_they_were(tmp_path, make, draw):
    generator, live = make(), make()
    draw(generator)
    with waypost.Run(tmp_path, {"rng": generator, "anchor": ANCHOR.copy()}) as run:
        run.save()
    waypost.Run(tmp_path, {"rng": live, "anchor": ANCHOR.copy()}).close()
    assert draw(waypost.load(tmp_path)["rng"]) == draw(live) == draw(generator)


def test_what_cannot_be_saved_is_named_and_nothing_is_written(tmp_path):
    loop = []
    loop.append(loop)
    for value in (object(), lambda: 0, np.array([None]), torch.empty(1, device="meta"), loop):
        with pytest.raises(waypost.Error, match=r"outer/1.* cannot be saved"):
            waypost.save(tmp_path / "tree", {"outer": [ANCHOR, value]})
    with pytest.raises(waypost.Error, match="no tensors"):
        waypost.save(tmp_path / "tree", {"step": 1})
    assert not list(tmp_path.iterdir())


def test_save_replaces_a_checkpoint_and_nothing_else(tmp_path):
    waypost.save(tmp_path / "tree", ANCHOR)
    waypost.save(tmp_path / "tree", ANCHOR + 1, step=4, metrics={"loss": np.float32(0.5)})
    assert bits(waypost.load(tmp_path / "tree")) == bits(ANCHOR + 1)
    assert waypost.checkpoints(tmp_path / "tree")[0].metrics == {"loss": 0.5}
    (tmp_path / "tree" / "mine.txt").write_text("mine")
    for path in (tmp_path / "tree" / "mine.txt", tmp_path):
        with pytest.raises(waypost.ExistsError):
            waypost.save(path, ANCHOR)
    assert [path.name for path in tmp_path.iterdir()] == ["tree"]


def test_open_is_lazy_and_verifies_what_it_reads(tmp_path):
    good = torch.ones(2, 2, dtype=torch.bfloat16)
    waypost.save(tmp_path / "tree", {"good": good, "bad": np.zeros(5, np.uint8)})
    flip_bit(tmp_path / "tree" / "data-00001.safetensors")
    with waypost.open(tmp_path / "tree") as file:
        entry = file["good"]
        assert (entry.dtype, entry.shape, entry.tobytes()) == ("bfloat16", (2, 2), bits(good)[3])
        assert entry.numpy().dtype == ml_dtypes.bfloat16
        with pytest.raises(waypost.CorruptError, match="bad is damaged"):
            file["bad"].numpy()
    with pytest.raises(waypost.Error, match="closed"):
        entry.tobytes()


@dataclass
class Settings:
    rate: float
    table: np.ndarray


def test_a_run_refills_containers_and_records_in_place(tmp_path):
    saved = {"log": [1, 2], "seen": {3}, "settings": Settings(0.5, ANCHOR), "pair": Pair(1, ANCHOR)}
    with waypost.Run(tmp_path, saved) as run:
        run.save()
    live = {"log": [], "seen": set(), "settings": Settings(0, np.zeros(3))}
    state = live | {"pair": Pair(0, np.zeros(3))}
    waypost.Run(tmp_path, state).close()
    assert bits(state) == bits(saved)
    assert all(state[name] is live[name] for name in live)


def test_no_framework_is_imported_and_torch_is_not_needed_to_load(tmp_path):
    waypost.save(tmp_path / "tree", {"w": torch.ones(2, dtype=torch.bfloat16)})
    result = run_script(
        """
        assert not {"torch", "jax", "tensorflow", "keras", "h5py", "ml_dtypes"} & sys.modules.keys()
        sys.modules["torch"] = None
        array = waypost.load(sys.argv[1])["w"]
        print(type(array).__name__, array.dtype)
        """,
        tmp_path / "tree",
    )
    assert result.stdout == "ndarray bfloat16\n", result.stderr


def test_load_leaves_out_what_a_run_keeps_for_itself(tmp_path):
    model = torch.nn.Linear(1, 1)
    model.hidden = torch.zeros(2)
    with waypost.Run(tmp_path, {"model": model}) as run:
        model.hidden = torch.ones(2)
        run.advance()
    with waypost.open(tmp_path) as reader:
        assert any(name.startswith("__attributes__/") for name in reader)
    assert list(waypost.load(tmp_path)) == ["model"]
