"""A large tensor that changes in part is stored as slices, and reads as any other."""

import numpy as np
import pytest
import safetensors.numpy

import waypost
from command_support import command, flip_last_byte, report
from format_reader import Checkpoint
from rank_support import on_ranks

ROWS, COLUMNS = 16_801, 1001  # just over 64 MiB, and no slice ends with a chunk
LAYOUTS = {
    "rows": lambda flat: flat.reshape(ROWS, COLUMNS),
    "one row": lambda flat: flat.reshape(1, -1),
    "transposed": lambda flat: flat.reshape(COLUMNS, ROWS).T,
}


def table(layout="rows"):
    return LAYOUTS[layout](np.arange(ROWS * COLUMNS, dtype=np.float32))


def touch(array, step):
    first = step * array.size // 7
    array.flat[first : first + array.size // 100] = -step


def train(folder, state, last, **options):
    with waypost.Run(folder, state, every_steps=1, **options) as run:
        while run.step < last:
            touch(state["table"], run.step + 1)
            run.advance()
    return waypost.checkpoints(folder)[-1]


def after(steps, layout="rows"):
    array = table(layout)
    for step in range(1, steps + 1):
        touch(array, step)
    return array


def data_files(checkpoint):
    return sorted(checkpoint.path.glob("data-*"))


@pytest.mark.parametrize(
    ("layout", "options"),
    [("rows", {}), ("one row", {"background": False}), ("transposed", {})],
)
def test_only_the_slices_that_changed_are_written(tmp_path, layout, options):
    for last in 3, 4:  # the second job resumes
        newest = train(tmp_path, dict(table=table(layout)), last, keep_last=1, **options)
        assert newest.commit == last
        assert newest.new_bytes < newest.size_bytes / 4
    assert np.array_equal(waypost.load(tmp_path)["table"], after(4, layout))


def test_every_reader_sees_the_whole_tensor(tmp_path):
    newest = train(tmp_path / "run", dict(table=table()), 3)
    expected, whole, flat = after(3), tmp_path / "whole", tmp_path / "flat.safetensors"
    assert len(data_files(newest)) > 8
    assert Checkpoint(newest.path).tensor("table").data == expected.tobytes()
    slices = [safetensors.numpy.load_file(path).get("table") for path in data_files(newest)]
    assert np.array_equal(np.concatenate([each for each in slices if each is not None]), expected)

    command("verify", newest.path)
    command("convert", newest.path, flat, "--only", "table")
    assert np.array_equal(safetensors.numpy.load_file(flat)["table"], expected)
    command("convert", newest.path, whole)
    command("diff", newest.path, whole)
    assert report("show", newest.path)["tensors"] == report("show", whole)["tensors"]
    command("rollback", tmp_path / "run", "--to", "2")
    assert np.array_equal(waypost.load(tmp_path / "run")["table"], after(2))


@pytest.mark.parametrize("change", [np.s_[:], np.s_[::500], np.s_[:0]])
def test_a_tensor_that_changes_throughout_or_never_stays_whole(tmp_path, change):
    state = dict(table=table(), count=np.zeros(1))
    with waypost.Run(tmp_path, state, every_steps=1, keep_last=1) as run:
        for _ in range(3):
            state["table"][change] += 64
            state["count"] += 1
            run.advance()
    assert len(Checkpoint(waypost.checkpoints(tmp_path)[-1].path).pieces["table"]) == 1


def test_a_tensor_that_starts_to_change_in_part_later_is_cut_then(tmp_path):
    state = dict(table=table())
    with waypost.Run(tmp_path, state, every_steps=1, keep_last=1) as run:
        for rows in np.s_[:], np.s_[:], np.s_[:9], np.s_[:9], np.s_[:9]:
            state["table"][rows] += 64
            run.advance()
    newest = waypost.checkpoints(tmp_path)[-1]
    assert newest.new_bytes < newest.size_bytes / 4
    assert np.array_equal(waypost.load(tmp_path)["table"], state["table"])


def test_a_job_that_does_not_link_writes_a_cut_tensor_whole_again(tmp_path):
    train(tmp_path, dict(table=table()), 2, keep_last=1)
    newest = train(tmp_path, dict(table=table()), 3, keep_last=1, link=False)
    assert len(Checkpoint(newest.path).pieces["table"]) == 1
    assert np.array_equal(waypost.load(tmp_path)["table"], after(3))


def test_a_damaged_slice_is_healed_from_the_live_state(tmp_path):
    state = dict(table=table())
    with waypost.Run(tmp_path, state, every_steps=1, keep_last=3, background=False) as run:
        for step in 1, 2:
            touch(state["table"], step)
            run.advance()
        damaged = run.checkpoints()[-1]
        flip_last_byte(data_files(damaged)[-2])
        assert "table is damaged" in command("verify", damaged.path, status=1).stdout
        touch(state["table"], 3)
        with pytest.warns(waypost.WaypostWarning, match="was healed"):
            run.advance()
    command("verify", tmp_path)


def test_slices_that_the_script_supplies_lie_on_disk_once_and_heal_a_resume(tmp_path):
    def make():
        return dict(table=np.arange(22_000 * 768, dtype=np.float32).reshape(-1, 768))

    for last in 3, 4:
        state = make()
        newest = train(tmp_path, state, last, keep_last=2)
        assert data_files(newest)[-2].stat().st_nlink == 2
    flip_last_byte(data_files(newest)[-2])
    resumed = make()
    with pytest.warns(waypost.WaypostWarning, match="was healed"):
        waypost.Run(tmp_path, resumed).close()
    assert np.array_equal(resumed["table"], state["table"])


def test_a_nan_counts_for_the_whole_tensor(tmp_path):
    state = dict(table=table())
    with waypost.Run(tmp_path, state, every_steps=1, keep_last=1, background=False) as run:
        for row, value in (0, 1), (0, 2), (9000, np.nan), (0, 3), (16_000, np.nan):
            state["table"][row] = value
            run.advance()
    assert [each.step for each in waypost.checkpoints(tmp_path)] == [2, 5]
    summary = Checkpoint(waypost.checkpoints(tmp_path)[-1].path).summary
    assert summary["poisons"] == [{"tensor": "table", "healthy": 2, "nan": True}]


def test_a_cut_tensor_and_another_are_not_loaded_into_one(tmp_path):
    train(tmp_path, dict(table=table(), other=table()), 2, keep_last=1)
    tied = table()
    with pytest.raises(waypost.MismatchError, match="differ, but their targets are tied"):
        waypost.Run(tmp_path, dict(table=tied, other=tied))


def train_on_rank(rank, folder, last):
    state = dict(table=table())
    train(folder, state, last, keep_last=1)
    assert np.array_equal(state["table"], after(last))


def test_ranks_cut_a_tensor_that_they_all_hold(tmp_path):
    on_ranks(2, train_on_rank, tmp_path, 2)
    on_ranks(2, train_on_rank, tmp_path, 3)
    newest = waypost.checkpoints(tmp_path)[-1]
    assert newest.new_bytes < newest.size_bytes / 4
    assert report("show", newest.path)["tensors"][0]["placement"] == "replicated"
