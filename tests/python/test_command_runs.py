"""waypost ls, verify, prune, pin and unpin."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import waypost
from command_support import command, flip_last_byte, report

LOSSES = [7.0, 5.0, 0.0, 1.0, 3.0, 4.0]


def train(folder, losses, **options):
    state = {"w": np.zeros(1024, np.float32)}
    with waypost.Run(folder, state, every_steps=10, **options) as run:
        for loss in losses:
            for _ in range(10):
                state["w"] += 1
                run.advance(loss=loss if run.step % 10 == 9 else None)
    return folder


@pytest.fixture
def run(tmp_path):
    return train(tmp_path / "run", LOSSES)


def at(run, step):
    return next(run.glob(f"*-step-{step}"))


def steps(run):
    return sorted(int(path.name.split("-")[-1]) for path in run.glob("*-step-*"))


def damage(run, step):
    flip_last_byte(next(at(run, step).glob("*.safetensors")))


def test_ls_gives_each_checkpoint_and_the_rule_that_keeps_it(tmp_path):
    run = train(tmp_path, LOSSES, keep_last=2, keep_best="loss")
    listed = report("ls", run)["checkpoints"]
    assert [(c["step"], c["metrics"]["loss"]) for c in listed] == [(30, 0), (50, 3), (60, 4)]
    assert [Path(c["path"]) for c in listed] == [at(run, step) for step in (30, 50, 60)]
    heading, best, last, *_ = command("ls", run).stdout.splitlines()
    assert heading.split() == ["COMMIT", "STEP", "AGE", "SIZE", "NEW", "loss", "KEPT", "BY"]
    assert re.fullmatch(r" +3 +30 +\d+[sm] .* 0  best.*", best)
    assert "last 2" in last


def test_ls_draws_each_metric(run):
    assert "loss  █▆▁▂▄▅  last 4  min 0  max 7" in command("ls", run).stdout


def test_ls_marks_metrics_that_are_absent_or_not_finite(tmp_path):
    run = train(tmp_path, [1.0, float("nan"), 1.0])
    waypost.annotate(at(run, 20), accuracy=0.5)
    text = command("ls", run).stdout
    assert "▄!▄" in text
    assert re.search(r" 1 +-  ", text)
    assert report("ls", run)["checkpoints"][1]["metrics"] == {"loss": "NaN", "accuracy": 0.5}


def test_ls_squeezes_a_long_run_into_one_line(tmp_path):
    spark = re.search("[▁-█]+", command("ls", train(tmp_path, range(50))).stdout)[0]
    assert (len(spark), spark[0], spark[-1]) == (40, "▁", "█")
    assert list(spark) == sorted(spark)


def test_ls_counts_shared_files_as_old(tmp_path):
    state = {"frozen": np.ones(2 << 20, np.uint8)}
    with waypost.Run(tmp_path, state, every_steps=1) as run:
        run.advance()
        run.advance()
    first, second = report("ls", tmp_path)["checkpoints"]
    assert second["new_bytes"] < 1 << 20 < first["new_bytes"] == first["size_bytes"]


def test_ls_names_a_damaged_manifest(run):
    (at(run, 20) / "manifest.json").write_text("{")
    text = command("ls", run, status=1).stdout
    assert re.search(r"20 +\? .*damaged", text)
    assert str(at(run, 20)) in text


def test_ls_of_an_empty_folder_says_so(tmp_path):
    assert "holds no checkpoints" in command("ls", tmp_path).stdout
    assert report("ls", tmp_path)["checkpoints"] == []


def test_verify_goes_on_past_damage(run):
    assert "All 6 checkpoints are intact." in command("verify", run).stdout
    damage(run, 20)
    next(at(run, 40).glob("*.safetensors")).unlink()
    (at(run, 50) / "manifest.json").unlink()
    found = report("verify", run, status=1)
    assert [result["status"] for result in found["results"]] == [
        *["ok", "damaged", "ok", "damaged", "damaged", "ok"]
    ]
    assert "w is damaged" in found["results"][1]["message"]
    assert "3 are damaged" in command("verify", run, status=1).stdout


def test_verify_takes_one_checkpoint(run):
    damage(run, 20)
    command("verify", at(run, 10))
    command("verify", run, "--step", 10)
    command("verify", at(run, 20), status=1)
    command("verify", run, "--step", 20, status=1)
    command("verify", run, "--step", 25, status=3)


def test_nothing_to_verify_is_never_fine(run, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    for path in [tmp_path, tmp_path / "empty", tmp_path / "notes.txt", tmp_path / "absent"]:
        assert "error" in report("verify", path, status=3)


def test_verify_checks_foreign_files_as_far_as_they_allow(tmp_path):
    archive, flat = tmp_path / "a.npz", tmp_path / "a.safetensors"
    np.savez(archive, w=np.zeros(4096))
    save_file({"w": np.zeros(4096)}, flat)
    assert "no checksums" not in command("verify", archive).stdout
    assert "no checksums" in command("verify", flat).stdout
    data = bytearray(archive.read_bytes())
    data[len(data) // 2] ^= 1
    archive.write_bytes(data)
    flat.write_bytes(flat.read_bytes()[:-1])
    command("verify", archive, status=1)
    command("verify", flat, status=1)


@pytest.mark.parametrize(
    ("rules", "survivors"),
    [
        (["--keep-last", "2"], [50, 60]),
        (["--keep-best", "loss"], [30, 60]),
        (["--keep-best", "loss:2"], [30, 40, 60]),
        (["--keep-best", "loss:max"], [10, 60]),
        (["--keep-best", "loss:2:max", "--keep-best", "loss:1:min"], [10, 20, 30, 60]),
        (["--keep-every-steps", "20"], [20, 40, 60]),
        (["--keep-every", "10 min", "--keep-last=2"], [10, 50, 60]),
    ],
)
def test_prune_keeps_what_the_rules_name(run, rules, survivors):
    planned = report("prune", run, *rules, "--dry-run")
    assert len(steps(run)) == 6
    done = report("prune", run, *rules)
    assert steps(run) == [c["step"] for c in done["kept"]] == survivors
    assert planned == done | {"dry_run": True}


def test_prune_tells_of_every_deletion(run):
    text = command("prune", run, "--keep-last", 4).stdout
    assert re.findall(r"^deleted +(\S+)", text, re.M) == ["000001-step-10", "000002-step-20"]
    assert "Deleted 2 of 6 checkpoints." in text


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([], "Say what to keep"),
        (["--keep-best", "los"], 'Did you mean "loss"?'),
        (["--keep-best", "loss:highest"], '"loss:highest"'),
        (["--keep-best", "loss:0"], "N from 1"),
    ],
)
def test_prune_deletes_nothing_on_a_doubtful_rule(run, rules, message):
    assert message in command("prune", run, *rules, status=2).stderr
    assert len(steps(run)) == 6


def test_prune_lets_no_damaged_checkpoint_push_out_a_good_one(run):
    damage(run, 60)
    assert "damaged" in command("prune", run, "--keep-last", 1, status=1).stderr
    assert steps(run) == [50, 60]


def test_a_live_run_can_be_pinned_but_not_pruned(run):
    with waypost.Run(run, {"w": np.zeros(1024, np.float32)}):
        command("prune", run, "--keep-last", 1, status=3)
        command("pin", run, "--step", 20)
    assert len(steps(run)) == 6


def test_pins_hold_until_they_are_removed(run):
    assert report("pin", run, "--step", 20)["changed"]
    assert "already pinned" in command("pin", at(run, 20)).stdout
    command("pin", ".", cwd=at(run, 30))
    assert report("pin", run)["step"] == 60
    command("prune", run, "--keep-best", "loss")
    assert {20, 30, 60} <= {*steps(run)}
    command("unpin", at(run, 20))
    assert "not pinned" in command("unpin", run, "--step", 20).stdout
    command("prune", run, "--keep-last", 1)
    assert 20 not in steps(run)
    assert 30 in steps(run)


def test_pin_refuses_a_step_that_is_not_there(run):
    assert "no checkpoint at step 25" in command("pin", run, "--step", 25, status=3).stderr
    assert not any(c["pinned"] for c in report("ls", run)["checkpoints"])


def test_ls_does_not_call_a_checkpoint_newest_because_it_is_listed_alone(run, tmp_path):
    waypost.pin(at(run, 20))
    waypost.save(tmp_path / "lone", {"w": np.ones(1)})
    paths = at(run, 10), at(run, 20), tmp_path / "lone"
    reasons = [report("ls", path)["checkpoints"][0]["reason"] for path in paths]
    assert reasons == ["unknown: list its run", "pinned", "no rule"]
