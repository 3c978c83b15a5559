"""The pickle reader: every protocol, nothing run, and limits that hold."""

import collections
import dataclasses
import os
import pathlib
import pickle
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import waypost
from read_checks import (
    Call,
    all_described,
    assert_past_limit,
    assert_refused,
    described,
    run_capped,
    stored,
    write,
    write_zip,
)

every_protocol = pytest.mark.parametrize("protocol", range(6))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("pickle") / "values.pkl"


def in_zip(path, data):
    """Torch's container holds any pickle, also one that its first bytes would not give away."""
    return write_zip(path, {"archive/data.pkl": data}, zipfile.ZIP_DEFLATED)


def reread(path, value, protocol):
    return waypost.load(write(path, pickle.dumps({"value": value}, protocol)))["value"]


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Settings(dict):
    pass


class History(list):
    pass


class Keyworded:
    def __getnewargs_ex__(self):
        return (1,), {"mode": "max"}

    def __getstate__(self):
        return [2, 3]


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-(2**200), 2**200)
    | st.text()
    | st.binary()
)
keys = scalars | st.tuples(scalars, scalars)
values = st.recursive(
    scalars | st.floats(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(values)
def test_plain_values_come_back_in_every_protocol(path, value):
    for protocol in range(6):
        assert repr(reread(path, value, protocol)) == repr(value)


@every_protocol
def test_edge_values_and_library_types_come_back(path, protocol):
    edges = [
        sign * 2**bits + step
        for bits in (7, 31, 63, 64, 72, 3000)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    ]
    value = [
        *edges,
        "\\u0041 \\\\u0041 \n\r\0\x1a é 权 🙂" * 100,
        bytes(range(256)) * 200,
        {1, 2},
        frozenset([3]),
        1.5 - 2j,
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        {0: "number", "0": "text", (0,): "tuple"},
    ]
    assert repr(reread(path, value, protocol)) == repr(value)
    others = [collections.defaultdict(list, a=[1]), bytearray(b"\xff"), pathlib.Path("/runs/a")]
    assert reread(path, others, protocol) == others


@every_protocol
def test_numpy_arrays_come_back(path, protocol):
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "c": cube,
        "fortran": np.asfortranarray(cube),
        "permuted": cube.transpose(1, 2, 0),
        "big_endian": cube.astype(">c8"),
        "scalar": np.array(3, np.int8),
        "empty": np.zeros((0, 2)),
        "bfloat16": cube.astype(ml_dtypes.bfloat16),
        "long": np.random.default_rng(0).random((90, 100)).T,
    }
    assert stored(write(path, pickle.dumps(arrays, protocol))) == all_described(arrays)


@every_protocol
def test_numpy_scalars_keep_their_types(path, protocol):
    numbers = [np.float16(0.1), np.float64(0.1), np.uint64(2**63), np.True_, np.complex64(1j)]
    assert repr(reread(path, numbers, protocol)) == repr(numbers)
    assert reread(path, np.str_("größe 🙂"), protocol) == "größe 🙂"


def test_equal_numpy_arrays_are_not_tied(path):
    first, second = reread(path, [np.zeros(1, np.uint8), np.zeros(1, np.uint8)], 4)
    assert not np.shares_memory(first, second)


def test_arrays_inside_an_object_array_are_found(path):
    ragged = np.array([np.arange(2), np.arange(3)], dtype=object)
    found = stored(write(path, pickle.dumps(ragged)))
    assert list(found.values()) == [described(array) for array in ragged]


@every_protocol
def test_a_call_is_recorded_and_never_made(path, tmp_path, protocol):
    record = reread(path, Call(os.mkdir, str(tmp_path / "made")), protocol)
    assert dict(record) == {"args": (str(tmp_path / "made"),)}
    assert not (tmp_path / "made").exists()


@every_protocol
def test_unknown_objects_keep_their_attributes_and_items(path, protocol):
    mapping = Settings(lr=0.5)
    mapping.lr, mapping.frozen = 0.5, True
    history = History([1, 2])
    history.items = "an attribute"
    records = reread(path, [Plain(args=[1], x=None), mapping, history], protocol)
    assert [dict(record) for record in records] == [
        {"args": [1], "x": None},
        {"lr": 0.5, "frozen": True},
        {"items": "an attribute", "<items>": [1, 2]},
    ]


def test_slots_keywords_and_other_states_are_kept(path):
    slotted, keyworded = reread(path, [Slotted(4), Keyworded()], 4)
    assert dict(slotted) == {"size": 4}
    assert dict(keyworded) == {"state": [2, 3], "args": (1,), "kwargs": {"mode": "max"}}


def test_objects_as_keys_and_in_sets_stay_apart(path):
    keyed, members = reread(path, [{Plain(): 1, Plain(): 2}, {Plain(), Plain()}], 4)
    assert keyed == {f"<{__name__}.Plain 0>": 1, f"<{__name__}.Plain 1>": 2}
    assert len(members) == 2


@every_protocol
def test_shared_values_are_repeated_and_cycles_are_cut(path, protocol):
    shared, loop = [1], ([2],)
    loop[0].append(loop)
    first, second, cut = reread(path, [shared, shared, loop], protocol)
    assert first == second == [1]
    assert cut[0][0] == 2
    assert dict(cut[0][1]) == {}


def test_objects_that_all_know_each_other_are_written_once(path):
    parts = [Plain(weight=np.full(2, i)) for i in range(30)]
    for part in parts:
        part.others = list(parts)
    found = stored(write(path, pickle.dumps(parts)))
    assert list(found.values()) == [described(part.weight) for part in parts]


@pytest.mark.parametrize(
    "data",
    [
        b"(lp1\nS'it\\'s\\n\\x41\\101\\\\'\np2\naS\"'\"\nag2\naL12L\naI-3\naI01\naF-1e-3\na.",
        b"]q\x01(U\x02abT\x02\x00\x00\x00cd\x8a\x01\x05\x8a\x00\x8b\x01\x00\x00\x00\xffe.",
        b"ccollections\nOrderedDict\n](](U\x01aK\x01e](U\x01bK\x02ee\x85R.",
        b"(\x8d\x01" + bytes(7) + b"a\x8e\x01" + bytes(7) + b"b2K\x010(K\x011(0l.",
    ],
)
def test_forms_that_this_python_does_not_write_read_as_it_reads_them(path, data):
    assert repr(waypost.load(in_zip(path, data))) == repr(pickle.loads(data))


@pytest.mark.parametrize("call", [b"(K\x01iold\nClass\n", b"(cold\nClass\nK\x01o"])
def test_classic_instances_are_records(path, call):
    record = waypost.load(in_zip(path, call + b"}U\x01aU\x01\xffsb."))
    assert dict(record) == {"a": b"\xff", "args": (1,)}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\xff.", "unknown opcode"),
        (b"]", "truncated"),
        (b"\x8e" + b"\xff" * 8, "truncated"),
        (b".", "does not end with one value"),
        (b"NN.", "does not end with one value"),
        (b"N(\x85.", "value that is not there"),
        (b"Nt.", "value that is not there"),
        (b"h\x05.", "never stored"),
        (b"Nr\xff\xff\xff\x7f.", "out of order"),
        (b"Npx\n.", "malformed reference"),
        (b"}(Nu.", "key with no value"),
        (b"(Nd.", "key with no value"),
        (b"}(K\x01NK\x01Nu.", "key 1 twice"),
        (b")Na.", "cannot hold items"),
        (b"]Nb.", "not an object"),
        (b"ca\nb\nNR.", "not a tuple"),
        (b"NN\x93.", "no name"),
        (b"(o.", "no class"),
        (b"I1x\n.", "an integer"),
        (b"F1,5\n.", "a float"),
        (b"S'open\n.", "a string"),
        (b"S'\\x4'\n.", "a string"),
        (b"V\\U00110000\n.", "a string"),
        (b"c_codecs\nencode\nV\\u0100\nVlatin1\n\x86R.", "Latin-1"),
        (b"ccollections\nOrderedDict\n]Na\x85R.", "a dict"),
        (pickle.dumps(np.zeros(7), 3).replace(b"K\x07", b"K\x08"), "a NumPy array"),
        (pickle.dumps(np.int16(0), 3).replace(b"i2", b"i4"), "a NumPy scalar"),
    ],
)
def test_a_malformed_pickle_is_refused_with_its_fault(path, data, words):
    assert_refused(in_zip(path, data), waypost.CorruptError, words)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x80\x04\x80\x06N.", "protocol later than 5"),
        (pickle.dumps(np.zeros(3), 5, buffer_callback=lambda _: False), "out-of-band"),
        (b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\n.", "joblib"),
        (pickle.dumps([1]) + pickle.dumps([2]), "not one pickle"),
    ],
)
def test_a_pickle_that_needs_more_than_itself_is_explained(path, data, words):
    assert_refused(write(path, data), waypost.UnsupportedError, words)


def test_nesting_is_read_up_to_its_limit(path):
    assert str(waypost.load(in_zip(path, b"N" + b"\x85" * 200 + b"."))).count("(") == 200
    for depth in (201, 1_000_000):
        assert_past_limit(in_zip(path, b"N" + b"\x85" * depth + b"."), "more than 200 levels")


@pytest.mark.slow
def test_a_long_list_is_within_the_limits(path):
    losses = [i / 7 for i in range(1_200_000)]
    assert reread(path, losses, 2) == losses


def long_text(size):
    return b"X" + struct.pack("<I", size) + b"a" * size


LIMITS = {
    "10 million values": lambda: b"(" + b"N" * 10_000_001 + b"l.",
    "40 million opcodes": lambda: b"N" + b"\x98" * 40_000_000 + b".",
    "shared values expand": lambda: b"N" + b"2\x86" * 100 + b".",
    "strings and names expand": lambda: b"(" + long_text(2**20) + b"2" * 100_000 + b"l.",
    "limit of 4300 digits": lambda: b"L" + b"9" * 4301 + b"\n.",
    "integer past the limit of 1 MiB": lambda: b"\x8b\x01\x00\x10\x00",
    "line of text past the limit": lambda: b"V" + b"a" * (2**28 + 1) + b"\n.",
}


@pytest.mark.parametrize("words", LIMITS)
def test_a_pickle_past_a_limit_is_refused_in_bounded_memory_and_time(path, words):
    assert_past_limit(in_zip(path, LIMITS[words]()), words)


def test_copies_made_while_parsing_are_limited(path):
    copies = b"cbuiltins\nset\nq\x00((" + b"N" * 2**20 + b"ltq\x01" + b"h\x00h\x01R" * 1000
    assert_past_limit(in_zip(path, copies), "1 GiB of memory", memory_mib=1400)


def test_a_long_key_over_many_arrays_is_limited(path):
    write(path, pickle.dumps({"k" * 2**20: [np.zeros(1)] * 10_000}))
    assert_past_limit(path, "strings and names expand")


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_large_array_in_a_pickle_streams_in_bounded_memory(path, protocol):
    write(path, pickle.dumps({"w": np.zeros(160 << 20, np.uint8)}, protocol))
    result = run_capped("verify", path, memory_mib=160)
    path.unlink()
    assert result.returncode == 0, result.stderr
