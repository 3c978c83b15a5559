"""A restart with other settings trains with them, and says so in one line."""

from argparse import Namespace
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import waypost
from exactness import train
from resuming import descend


def decay(step, length):
    return 1 - step / length


class Decay:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return decay(step, self.length)


def configured(optimizer, length):
    options = Namespace(schedule={"length": length})
    return schedules.LambdaLR(optimizer, lambda step: decay(step, options.schedule["length"]))


SCHEDULES = {
    "callable": lambda o, n: schedules.LambdaLR(o, Decay(n)),
    "configured": configured,
    "cosine": lambda o, n: schedules.CosineAnnealingLR(o, n, eta_min=1e-4),
    "step": lambda o, n: schedules.StepLR(o, n // 5),
    "restarts": lambda o, n: schedules.CosineAnnealingWarmRestarts(o, n // 3),
    "one cycle": lambda o, n: schedules.OneCycleLR(o, o.defaults["lr"], n),
    "closure": lambda o, n: schedules.LambdaLR(o, lambda step: min(step / 2, 1 - step / n)),
    "partial": lambda o, n: schedules.LambdaLR(o, partial(decay, length=n)),
    "sequential": lambda o, n: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=2), schedules.CosineAnnealingLR(o, n)], [2]
    ),
    "chained": lambda o, n: schedules.ChainedScheduler(
        [schedules.ExponentialLR(o, 0.9), schedules.PolynomialLR(o, n)]
    ),
}


def maker(schedule=None, lr=0.01, length=10, dropout=0.1, **settings):
    def make():
        model = nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 1))
        optimizer = optim.AdamW(model.parameters(), copy_of(lr), **settings)
        scheduler = {"scheduler": schedule(optimizer, length)} if schedule else {}
        return {"model": model, "optimizer": optimizer, "rates": [], **scheduler}

    return make


def copy_of(lr):
    return lr.clone() if isinstance(lr, torch.Tensor) else lr


def step(state, number):
    group = state["optimizer"].param_groups[0]
    state["rates"].append((float(group["lr"]), group["betas"], group["weight_decay"]))
    descend(state)


@pytest.mark.parametrize("edit", [{"lr": 0.002}, {"length": 20}, {"lr": 0.03, "length": 15}])
@pytest.mark.parametrize("name", SCHEDULES)
def test_an_edited_schedule_goes_on_as_if_it_had_always_been_so(tmp_path, caplog, name, edit):
    edited = maker(SCHEDULES[name], **edit)
    train(maker(SCHEDULES[name]), step, 4, tmp_path)
    train(edited, step, 6, tmp_path)
    assert train(edited, step, 9, tmp_path)["rates"][4:] == train(edited, step, 9)["rates"][4:]
    assert [text.startswith("The script has changed") for text in caplog.messages] == [True]


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_settings_and_attributes_that_training_left_are_the_scripts(tmp_path, caplog, wrap):
    train(maker(lr=wrap(0.5)), step, 3, tmp_path)
    state = train(maker(lr=wrap(0.25), weight_decay=0.3, dropout=0.2), step, 4, tmp_path)
    assert (state["rates"][3], state["model"][0].p) == ((0.25, (0.9, 0.999), 0.3), 0.2)
    (line,) = caplog.messages
    assert all(part in line for part in ("from 0.5 to 0.25", "from 0.01 to 0.3", "p to 0.2"))


def test_a_hash_of_this_process_is_no_edit(tmp_path, caplog):
    for text in ("first process", "second process"):
        model = nn.Linear(2, 2)
        model.config_hash = hash(text)
        with waypost.Run(tmp_path, {"model": model}) as run:
            run.advance()
    assert run.restored and "config_hash" not in caplog.text


def test_a_rate_that_no_count_decides_keeps_its_fraction_of_the_base(tmp_path):
    def plateau(optimizer, _):
        return schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    def stall(state, number):
        state["scheduler"].step(1.0)

    train(maker(plateau, lr=1.0), stall, 3, tmp_path)
    state = train(maker(plateau, lr=0.1), stall, 3, tmp_path)
    assert state["optimizer"].param_groups[0]["lr"] == state["scheduler"].get_last_lr()[0] == 0.025


@pytest.mark.parametrize("name", ["cosine", "partial"])
def test_a_fresh_scheduler_starts_from_the_new_rate(tmp_path, name):
    edited = maker(SCHEDULES[name], lr=0.001)
    train(maker(SCHEDULES[name]), step, 4, tmp_path)
    resumed = train(edited, step, 7, tmp_path, fresh="scheduler")
    assert resumed["rates"][4:] == train(edited, step, 3)["rates"]


def test_a_rollback_to_before_an_edit_keeps_the_edit(tmp_path):
    edited = maker(SCHEDULES["cosine"], lr=0.002)
    train(maker(SCHEDULES["cosine"]), step, 4, tmp_path, every_steps=2)
    with waypost.Run(tmp_path, state := edited()) as run:
        step(state, 4)
        run.restore(2)
        step(state, 2)
    assert state["rates"][2] == train(edited, step, 3)["rates"][2]


def test_a_schedule_that_is_now_too_short_is_refused(tmp_path):
    train(maker(SCHEDULES["one cycle"]), step, 8, tmp_path)
    with pytest.raises(waypost.MismatchError, match="cannot take the 8 steps"):
        waypost.Run(tmp_path, maker(SCHEDULES["one cycle"], length=5)())


class Annealer:
    def __init__(self, temperature=1.0, length=10):
        self.temperature, self.length, self.stride = temperature, length, 1 / length
        self.token = torch.rand(1).item()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def anneal(state, number):
    state["annealer"].temperature -= state["annealer"].stride


def annealing(**arguments):
    return lambda: {"w": torch.ones(1), "annealer": Annealer(**arguments)}


def test_an_objects_arguments_are_the_scripts_and_what_it_drew_is_the_checkpoints(tmp_path):
    token = train(annealing(), anneal, 2, tmp_path)["annealer"].token
    assert train(annealing(), anneal, 2, tmp_path, seed=1)["annealer"].token == token
    annealer = train(annealing(length=20), anneal, 2, tmp_path)["annealer"]
    assert (annealer.temperature, annealer.length, annealer.stride) == (0.8, 20, 0.05)


def test_what_both_changed_is_refused_with_both_values(tmp_path):
    train(annealing(), anneal, 2, tmp_path)
    with pytest.raises(waypost.MismatchError, match=r"made it 0\.8.*as 2\.0\n.*fresh='annealer'"):
        waypost.Run(tmp_path, annealing(temperature=2.0)())
    state = train(annealing(temperature=2.0), anneal, 2, tmp_path, fresh="annealer")
    assert state["annealer"].temperature == 2


def test_a_checkpoint_with_no_starting_values_wins(tmp_path):
    waypost.save(tmp_path / "old", train(maker(), step, 2), step=2)
    state = train(maker(lr=0.5), step, 3, tmp_path / "new", start_from=tmp_path / "old")
    assert state["rates"][2][0] == 0.01


@pytest.mark.parametrize("scale", [1.0, torch.ones(2)])
@pytest.mark.parametrize("replaces", [False, True])
def test_a_credential_in_a_dict_that_is_saved_stays_the_scripts(tmp_path, scale, replaces):
    for count, key in enumerate(["hunter2", "hunter3"], 1):
        model = nn.Linear(1, 1)
        model.options = {"api_key": key, "hub": {"token": key}, "scale": scale, "count": 0}
        model.page = {"token": "first"}
        with waypost.Run(tmp_path, {"model": model}) as run:
            model.options = dict(model.options) if replaces else model.options
            model.options["count"] += 1
            model.page["token"] += "+"
            run.advance()
        assert (model.options["api_key"], model.options["hub"]) == (key, {"token": key})
        assert (model.options["count"], model.page["token"]) == (count, "first" + "+" * count)
    assert not any(b"hunter" in each.read_bytes() for each in tmp_path.glob("*/*"))


def test_text_that_a_state_dict_leaves_out_is_not_written(tmp_path):
    class Client(Annealer):
        def state_dict(self):
            return {"temperature": self.temperature}

    (client := Client()).login = {"password": "hunter2"}
    train(lambda: {"w": torch.ones(1), "annealer": client}, anneal, 1, tmp_path)
    assert not any(b"hunter2" in each.read_bytes() for each in tmp_path.glob("*/*"))
