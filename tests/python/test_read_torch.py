"""Files from torch.save, read without torch's help."""

import collections
import dataclasses
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from read_checks import (
    Call,
    all_described,
    assert_past_limit,
    assert_refused,
    described,
    members_of,
    replace_once,
    run_capped,
    stored,
    write,
    write_zip,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
    "complex32 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz "
    "float8_e8m0fnu float4_e2m1fn_x2 bits16"
)


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.pt"


@pytest.fixture(params=["zip", "legacy"])
def save(request, path):
    def save(value, **options):
        torch.save(value, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return save


def saved(value, path, **options):
    torch.save(value, path, **options)
    return path


def saved_legacy(value, path):
    return saved(value, path, _use_new_zipfile_serialization=False)


def view_of(storage, offset, shape, strides):
    return Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Linear(3, 3, bias=False)
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), shared)
        self.again = shared
        self.scale = nn.Parameter(torch.rand(2))
        self.register_buffer("kept", torch.rand(2))
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.register_module("absent", None)
        self.not_state = torch.rand(2)
        self.owner = [self]


@dataclasses.dataclass
class Options:
    lr: float


class Marked(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_state_dict_is_read_in_every_protocol(save, protocol):
    state = Net().state_dict()
    path = save(state, pickle_protocol=protocol)
    assert stored(path) == all_described(state)
    loaded = waypost.load(path)
    assert type(loaded) is collections.OrderedDict
    assert list(loaded) == list(state)
    assert loaded._metadata == state._metadata
    Net().load_state_dict(loaded)


def test_every_dtype_keeps_its_bits(save):
    bits = torch.randint(0, 256, (2, 32), dtype=torch.uint8)
    tensors = {name: bits.clone().view(getattr(torch, name)) for name in DTYPES.split()}
    tensors["bool"] = bits > 100
    assert stored(save(tensors)) == all_described(tensors)


def test_views_give_their_own_values(save):
    base = torch.rand(4, 5, 6)
    complex_base = torch.rand(3, 2, dtype=torch.complex64)
    views = {
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1:, ::2, 1::3],
        "element": base[3, 4, 5],
        "broadcast": base[0, :, :1].expand(3, 5, 7),
        "overlapping": base.flatten().unfold(0, 7, 2),
        "empty_at_the_end": base.flatten()[120:],
        "empty": torch.empty(2, 0, 3),
        "conjugate": complex_base.t().conj(),
        "negative": complex_base.clone().conj().imag,
        "both": torch._neg_view(complex_base.conj()),
        "negative_integers": torch._neg_view(torch.arange(-2, 3, dtype=torch.int16)),
    }
    assert stored(save(views)) == all_described(views)


def test_tied_weights_stay_tied_and_other_views_do_not(save):
    weight = torch.rand(3, 3)
    loaded = waypost.load(save({"a": weight, "b": weight.detach(), "c": weight.t()}))
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
    assert torch.equal(loaded["c"], weight.t())


def test_channels_last_strides_are_kept(save):
    weight = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    loaded = waypost.load(save({"w": weight}))["w"]
    assert torch.equal(loaded, weight)
    assert loaded.stride() == weight.stride()


def test_a_lone_tensor_or_storage_has_the_empty_name(save):
    tensor = torch.rand(5)
    assert stored(save(tensor)) == {"": described(tensor)}
    assert stored(save(tensor.storage())) == {"": described(tensor)}


def test_parameters_and_subclasses_are_plain_tensors(save):
    noted = nn.Parameter(torch.rand(2))
    noted.note = "kept in its state"
    plain = torch.rand(2)
    tensors = {"plain": nn.Parameter(torch.rand(2)), "noted": noted, "buffer": nn.Buffer(plain)}
    found = stored(save({**tensors, "marked": plain.as_subclass(Marked), "w": Wrapper(plain)}))
    assert found == all_described({**tensors, "marked": plain, "w/inner": plain})


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_a_whole_module_has_its_state_dict_names(save, protocol):
    net = Net()
    found = stored(save(net, pickle_protocol=protocol))
    assert list(found) == list(net.state_dict())
    assert found == all_described(net.state_dict())


def test_a_training_checkpoint_keeps_its_values_and_types(save):
    net = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(net.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    net(torch.rand(2)).sum().backward()
    optimizer.step()
    values = {
        "scheduler": scheduler.state_dict(),
        "size": torch.Size([2, 3]),
        "dtype": torch.bfloat16,
        "devices": [torch.device("cpu"), torch.device("cuda", 1)],
        "best": np.float32(0.1),
        "generator": np.random.default_rng(0).bit_generator.state,
    }
    state = {"optimizer": optimizer.state_dict(), "args": Options(lr=0.5), **values}
    loaded = waypost.load(save({**state, "counts": np.arange(1000)}))
    assert repr({name: loaded[name] for name in values}) == repr(values)
    assert loaded["args"]["lr"] == 0.5
    assert described(loaded["counts"]) == described(np.arange(1000))
    assert loaded["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    torch.testing.assert_close(
        loaded["optimizer"]["state"], state["optimizer"]["state"], rtol=0, atol=0
    )


def test_an_optimizer_keyed_by_its_parameters_is_named_by_position(save):
    weight = nn.Parameter(torch.rand(2))
    optimizer = torch.optim.Adagrad([weight], initial_accumulator_value=0.5)
    found = stored(save(optimizer))
    assert found["state/<tensor 0>/sum"] == described(optimizer.state[weight]["sum"])


def test_sparse_tensors_are_records_of_their_parts(save):
    coo, csr = torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()
    path = save({"coo": coo, "csr": csr})
    assert stored(path) == all_described(
        {
            "coo/indices": coo.indices(),
            "coo/values": coo.values(),
            "csr/compressed_indices": csr.crow_indices(),
            "csr/indices": csr.col_indices(),
            "csr/values": csr.values(),
        }
    )
    record = waypost.load(path)["csr"]
    assert (record["layout"], record["size"]) == ("torch.sparse_csr", (3, 3))


def test_quantized_tensors_are_records_of_integers_and_scales(save):
    values, scales, zeros = torch.rand(2, 4), torch.tensor([0.1, 0.2]), torch.tensor([1, 2])
    whole = torch.quantize_per_tensor(values, 0.125, 3, torch.qint8)
    rows = torch.quantize_per_channel(values, scales, zeros, 0, torch.quint8)
    packed = torch.quantize_per_tensor(values, 0.125, 3, torch.quint4x2)
    path = save({"whole": whole, "rows": rows, "packed": packed})
    assert stored(path) == all_described(
        {
            "whole/int_repr": whole.int_repr(),
            "rows/int_repr": rows.int_repr(),
            "rows/scale": rows.q_per_channel_scales(),
            "rows/zero_point": rows.q_per_channel_zero_points(),
            "packed/int_repr": packed.int_repr(),
        }
    )
    record = waypost.load(path)["whole"]
    assert (record["dtype"], record["scale"], record["zero_point"]) == ("qint8", 0.125, 3)


def test_meta_and_nested_tensors_are_records(save):
    nested = torch.nested.nested_tensor([torch.rand(2), torch.rand(3)])
    loaded = waypost.load(save({"meta": torch.empty(2, 3, device="meta"), "nested": nested}))
    assert dict(loaded["meta"]) == {"device": "meta", "dtype": torch.float32, "size": (2, 3)}
    assert torch.equal(loaded["nested"]["values"], torch.cat(nested.unbind()))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_tensors_in_a_plain_pickle_are_read(path, protocol):
    tensors = {"w": torch.rand(30, 20).t(), "b": torch.arange(3)}
    assert stored(write(path, pickle.dumps(tensors, protocol))) == all_described(tensors)


def test_a_big_endian_file_gives_what_torch_loads(path):
    tensors = [torch.rand(3, 2).t(), torch.arange(3), torch.rand(2, dtype=torch.complex64)]
    members = members_of(saved(tensors, path))
    members["model/byteorder"] = b"big"
    for key, code in enumerate(["f4", "i8", "c8"]):
        name = f"model/data/{key}"
        members[name] = np.frombuffer(members[name], code).byteswap().tobytes()
    write_zip(path, members)
    torch.testing.assert_close(torch.load(path), tensors)
    assert list(stored(path).values()) == [described(tensor) for tensor in tensors]


@pytest.mark.parametrize("folder", ["", "outer/model/"])
def test_a_file_that_was_zipped_again_is_read_in_any_order(path, folder):
    flat = torch.rand(600_000)
    views = {str(at): flat[at : at + 9] for at in (590_000, 70_000, 400_000, 0, 131_070, 65_536)}
    views["columns"] = flat.view(300, 2000)[:, :2].t()
    members = members_of(saved(views, path))
    moved = {folder + name.removeprefix("model/"): data for name, data in members.items()}
    write_zip(path, {"empty/": b"", **moved}, zipfile.ZIP_DEFLATED)
    assert stored(path) == all_described(views)


def test_a_file_saved_without_checksums_is_read(path):
    tensor = torch.rand(3)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensor, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert stored(path) == {"": described(tensor)}


def test_an_old_view_of_a_storage_starts_at_its_offset(path):
    saved_legacy(torch.arange(6.0)[:2], path)
    replace_once(path, b"K\x06Nt", b"K\x06(X\x01\x00\x00\x00vK\x03K\x03tt")
    assert stored(path) == {"": described(torch.load(path, weights_only=False))}
    assert waypost.load(path).tolist() == [3, 4]


def test_damage_outside_a_view_is_found_by_reading_it_but_not_by_opening(path):
    base = torch.arange(100.0)
    replace_once(saved({"head": base[:2]}, path), base[-2:].numpy().tobytes(), b"12345678")
    with waypost.open(path) as file:
        assert list(file) == ["head"]
    assert_refused(path, waypost.CorruptError, "data/0 fails its CRC")


def test_a_damaged_pickle_is_found_on_opening(path):
    replace_once(saved({"weight": torch.rand(2)}, path), b"weight", b"height")
    assert_refused(path, waypost.CorruptError, "data.pkl fails its CRC")


def test_verify_checks_members_that_no_tensor_uses(path):
    members = members_of(saved(torch.rand(2), path))
    write_zip(path, {**members, "model/notes": b"original"})
    assert run_capped("verify", path).returncode == 0
    result = run_capped("verify", replace_once(path, b"original", b"0riginal"))
    assert result.returncode == 1
    assert "model/notes fails its CRC" in result.stdout + result.stderr


def test_a_file_cut_anywhere_is_called_truncated(save):
    path = save({"w": torch.rand(9), "step": 3})
    data = path.read_bytes()
    for size in range(16, len(data), 7):
        assert_refused(write(path, data[:size]), waypost.CorruptError, "truncated")


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "words"),
    [
        (3, (2,), (1,), "past the end"),
        (0, (2, 2), (3, 1), "past the end"),
        (0, (3,), (2**62,), "past the end"),
        (0, (2**62, 2**62), (0, 0), "impossible shape"),
        (0, (2,), (-1,), "malformed"),
        (0, (2, 2), (1,), "malformed"),
        ("0", (2,), (1,), "malformed"),
    ],
)
def test_a_view_that_leaves_its_storage_is_refused(save, offset, shape, strides, words):
    path = save(view_of(torch.rand(4).storage(), offset, shape, strides))
    assert_refused(path, waypost.CorruptError, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model/data/0": None}, "storage 0 is missing"),
        ({"model/data/0": b"1234"}, "storage 0 is shorter"),
        ({"model/byteorder": b"middle"}, "byte order"),
    ],
)
def test_members_that_contradict_the_pickle_are_refused(path, change, words):
    members = members_of(saved(torch.rand(2), path)) | change
    write_zip(path, {name: data for name, data in members.items() if data is not None})
    assert_refused(path, waypost.CorruptError, words)


@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        (b"FloatStorage", b"OtherStorage", waypost.UnsupportedError, "type torch.OtherStorage"),
        (b"storage", b"stowage", waypost.CorruptError, "a storage in its pickle is malformed"),
        (b"M\xe9\x03.", b"M\xea\x03.", waypost.CorruptError, "format version"),
        (b"\x07" + bytes(7), b"\x06" + bytes(7), waypost.CorruptError, "not of the size"),
    ],
)
def test_a_legacy_file_with_unknown_parts_is_refused(path, old, new, kind, words):
    saved_legacy([torch.rand(7), torch.ones(2, dtype=torch.uint16)], path)
    assert_refused(replace_once(path, old, new), kind, words)


@pytest.mark.parametrize(
    ("dtype", "old", "new", "view_is_known"),
    [
        (torch.complex32, "complex32", "bcomplex32", True),
        (torch.float32, "FloatStorage", "OtherStorage", True),
        (torch.uint16, "uint16", "uint17", False),
    ],
)
def test_a_tensor_of_a_newer_dtype_is_opaque(path, dtype, old, new, view_is_known):
    whole = torch.arange(6 * dtype.itemsize, dtype=torch.uint8).view(dtype).reshape(2, 3)
    members = members_of(saved({"whole": whole, "row": whole[1], "w": torch.arange(2)}, path))
    old_line, new_line = f"\n{old}\n".encode(), f"\n{new}\n".encode()
    write_zip(path, {name: data.replace(old_line, new_line) for name, data in members.items()})
    data = described(whole)[2]
    assert stored(path) == {
        "whole": (new, (2, 3), data),
        "row": (new, (3,), data[len(data) // 2 :]) if view_is_known else (new, (len(data),), data),
        "w": described(torch.arange(2)),
    }
    assert torch.equal(waypost.load(path)["w"], torch.arange(2))


def test_protocol_zero_is_explained(save):
    assert_refused(save(torch.rand(2), pickle_protocol=0), waypost.UnsupportedError, "protocol=0")


def test_torchscript_is_explained(path):
    torch.jit.trace(nn.Linear(2, 2), torch.rand(2)).save(str(path))
    assert_refused(path, waypost.UnsupportedError, "TorchScript.*state_dict")


def test_a_tar_is_explained(path, tmp_path):
    with tarfile.open(path, "w") as archive:
        archive.add(write(tmp_path / "storages", b"."), "storages")
    assert_refused(path, waypost.UnsupportedError, "tar archive")


def test_broadcasting_is_read_up_to_its_limit(path):
    with waypost.open(saved(torch.zeros(1).expand(2**30), path)) as file:
        assert tuple(file[""].shape) == (2**30,)
    assert_past_limit(saved(torch.zeros(1).expand(2**40), path), "limit of 4 GiB")


def test_too_many_dimensions_are_refused(path):
    assert_past_limit(saved(torch.zeros([1] * 65), path), "limit of 64 dimensions")


@pytest.mark.slow
def test_a_large_transposed_tensor_streams_in_bounded_memory(path):
    tensor = torch.arange(2**25 + 2**24, dtype=torch.int32).view(2**12, -1).t()
    result = run_capped("verify", saved({"w": tensor}, path), memory_mib=160)
    assert result.returncode == 0, result.stderr
    assert torch.equal(waypost.load(path)["w"], tensor)
    path.unlink()
