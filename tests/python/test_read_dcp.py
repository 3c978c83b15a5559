"""Folders that torch.distributed.checkpoint wrote: reading them, and going on from them."""

import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import dcp_jobs
import waypost
from command_support import command
from dcp_jobs import LAYOUTS, Tiles
from rank_support import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")

BASE = torch.arange(120.0).view(4, 5, 6)


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    return folder, dcp_jobs.uninterrupted(folder)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, single):
    folder = tmp_path_factory.mktemp("sharded")
    return folder, *on_ranks(2, dcp_jobs.save_and_take_over, folder, single[0])[0]


@pytest.fixture
def small(tmp_path):
    dcp.save({"w": Tiles(BASE, {0: [2]}), "n": 1}, checkpoint_id=tmp_path / "small")
    return tmp_path / "small"


def edit_metadata(folder, edit):
    about = pickle.loads((folder / ".metadata").read_bytes())
    edit(about)
    (folder / ".metadata").write_bytes(pickle.dumps(about))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_goes_on_exactly_on_the_same_and_on_fewer_ranks(sharded, tmp_path, layout):
    folder, expected, taken_over = sharded
    assert taken_over[layout] == expected
    assert dcp_jobs.take_over(folder / layout, tmp_path) == expected


def test_a_run_goes_on_exactly_on_more_ranks(single, sharded):
    assert sharded[2]["single"] == single[1]


def test_an_optimizer_with_no_state_is_taken_over(tmp_path):
    expected = dcp_jobs.uninterrupted(tmp_path, optimizer=torch.optim.SGD)
    for layout in LAYOUTS:
        run = tmp_path / "runs" / layout
        assert dcp_jobs.take_over(tmp_path / layout, run, optimizer=torch.optim.SGD) == expected


def first_step(source, directory):
    with waypost.Run(directory, {"w": BASE.clone()}, start_from=source) as run:
        return run.step


def test_the_step_comes_from_the_folders_name(tmp_path, caplog):
    told = ["checkpoint-500", "step_500", "500", "iter_0000500", "epoch=1-step=500.ckpt"]
    for name in [*told, "epoch_3", "checkpoint"]:
        dcp.save({"w": BASE}, checkpoint_id=tmp_path / name)
    (tmp_path / "latest").symlink_to("step_500")
    (tmp_path / "step-500").symlink_to("checkpoint")
    for index, name in enumerate([*told, "latest", "step-500", "500/.metadata"]):
        assert first_step(tmp_path / name, tmp_path / f"run{index}") == 500, name
    assert "counts from 0" not in caplog.text
    assert first_step(tmp_path / "epoch_3", tmp_path / "run") == 0
    assert "counts from 0" in caplog.text


def test_a_saved_step_outranks_the_number_of_a_checkpoint(tmp_path):
    dcp.save({"w": BASE, "progress": {"step": 70}}, checkpoint_id=tmp_path / "checkpoint_2")
    assert first_step(tmp_path / "checkpoint_2", tmp_path / "run") == 70


def test_flat_groups_that_the_script_has_merged_are_refused(single, tmp_path):
    state = dcp_jobs.make(1)
    state["optimizer"] = torch.optim.AdamW(state["model"].parameters())
    with pytest.raises(waypost.MismatchError, match="2 parameter groups in the checkpoint"):
        waypost.Run(tmp_path, state, start_from=single[0] / "flat", fresh=["scheduler"])


def test_an_entry_that_two_branches_hold_is_not_guessed(tmp_path):
    saved = {"teacher": {"w": BASE + 1}, "student": {"w": BASE}}
    dcp.save(saved, checkpoint_id=tmp_path / "old")
    state = {"w": torch.zeros_like(BASE)}
    options = {"start_from": tmp_path / "old", "optional": ["student", "teacher"]}
    with pytest.raises(waypost.MismatchError, match="w is not in the checkpoint"):
        waypost.Run(tmp_path / "run", state, **options)
    options |= {"rename": {"student/w": "w"}}
    with waypost.Run(tmp_path / "run", state, **options):
        assert torch.equal(state["w"], BASE)


def test_shards_read_as_torch_joins_them(sharded, tmp_path):
    folder = sharded[0] / "app"
    dcp_to_torch_save(folder, tmp_path / "joined.pt")
    joined = torch.load(tmp_path / "joined.pt", weights_only=False)["app"]
    loaded = waypost.load(folder)["app"]
    torch.testing.assert_close(loaded["optim"]["state"], joined["optim"]["state"], rtol=0, atol=0)
    model = dcp_jobs.make(1)["model"]
    waypost.load_into(model, folder, subtree="app/model")
    torch.testing.assert_close(dict(model.state_dict()), joined["model"], rtol=0, atol=0)
    assert "app/model/0.weight" in command("show", folder).stdout
    command("verify", folder)
    command("convert", folder, tmp_path / "copy")
    for other in ("joined.pt", "copy"):
        command("diff", folder, tmp_path / other)


def test_chunks_on_any_axes_are_joined(tmp_path):
    large = torch.arange(3 << 20, dtype=torch.int32).view(3, -1)
    expected = {"grid": BASE.bfloat16(), "columns": BASE.permute(2, 0, 1), "large": large}
    cuts = {"grid": {0: [1], 1: [2, 3], 2: [5]}, "columns": {2: [2]}, "large": {1: [70001]}}
    dcp.save({name: Tiles(expected[name], cuts[name]) for name in cuts}, checkpoint_id=tmp_path)
    torch.testing.assert_close(waypost.load(tmp_path), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"thread_count": 2},
        {"single_file_per_rank": False},
        {"serialization_format": SerializationFormat.SAFETENSORS},
    ],
)
def test_each_way_of_writing_is_read(tmp_path, options):
    tensors = {"w": BASE, "none": BASE[:0], "list": [torch.tensor(True), {"a": BASE[0].half()}]}
    state = {**tensors, "pair": (BASE[1], 2), "gap": [{}, {"name": "x"}]}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, **options))
    loaded = waypost.load(tmp_path)
    assert loaded.pop("gap") == state.pop("gap")
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    command("verify", tmp_path)


@pytest.mark.parametrize(
    ("name", "harm", "words"),
    [
        ("__1_0.distcp", os.remove, "__1_0.distcp is missing"),
        ("__1_0.distcp", lambda file: os.truncate(file, file.stat().st_size - 1), "truncated"),
        (".metadata", os.remove, "did not finish"),
        (".metadata", lambda file: os.truncate(file, 300), "truncated"),
    ],
)
def test_a_lost_or_cut_file_is_damage(sharded, tmp_path, name, harm, words):
    folder = shutil.copytree(sharded[0] / "app", tmp_path / "copy")
    harm(folder / name)
    with pytest.raises(waypost.CorruptError, match=words):
        waypost.open(folder)
    assert words in command("verify", folder, status=1).stdout


def test_a_flipped_bit_is_found(small):
    data = bytearray((small / "__0_0.distcp").read_bytes())
    data[data.index(BASE[3].numpy().tobytes())] ^= 1
    (small / "__0_0.distcp").write_bytes(data)
    with pytest.raises(waypost.CorruptError, match=r"CRC.* w lies"):
        waypost.load(small)
    command("verify", small, status=1)


def lead_outside(about):
    for info in about.storage_data.values():
        info.relative_path = "../small/__0_0.distcp"


def compress(about):
    for info in about.storage_data.values():
        info.transform_descriptors = ["stream.zstd/1"]


def widen(about):
    about.state_dict_metadata["w"].properties.dtype = torch.int32


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lead_outside, "outside its folder"),
        (compress, "extension stream.zstd"),
        (widen, "different saves"),
        (lambda about: about.state_dict_metadata["w"].chunks.pop(), "leave a gap"),
        (lambda about: about.storage_data.popitem(), "where all of"),
        (lambda about: about.planner_data.update(n=("w", "n")), "do not form a tree"),
        (lambda about: about.planner_data.update(n=("n", 1 << 40)), "limit"),
    ],
)
def test_metadata_that_cannot_be_right_is_refused(small, edit, words):
    edit_metadata(small, edit)
    with pytest.raises(waypost.Error, match=words):
        waypost.load(small)


def test_no_code_runs(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dcp.save({"w": BASE, "value": Marker()}, checkpoint_id=tmp_path / "a")
    edit_metadata(tmp_path / "a", lambda about: setattr(about, "storage_meta", Marker()))
    assert torch.equal(waypost.load(tmp_path / "a")["w"], BASE)
    assert not (tmp_path / "ran").exists()


def test_deepspeed_is_refused_by_name(tmp_path):
    (tmp_path / "global_step5").mkdir()
    for name in ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"):
        torch.save({"module": {"w": BASE}}, tmp_path / "global_step5" / name)
    for folder in (tmp_path, tmp_path / "global_step5"):
        with pytest.raises(waypost.UnsupportedError, match=r"DeepSpeed.*zero_to_fp32"):
            waypost.Run(tmp_path / "run", {"w": BASE.clone()}, start_from=folder)
        assert "DeepSpeed" in command("verify", folder, status=3).stderr
