"""A run goes on exactly after its model was refactored, or after it began with torch.save."""

import ast
import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from waypost import Rule
from waypost.torch import Gradients


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(names=("fc1", "fc2"), seed=0, kind=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names))
    optimizer = kind(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps, run=None):
    for step in steps:
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        state["optimizer"].zero_grad()
        state["model"](batch).square().mean().backward()
        state["optimizer"].step()
        state["scheduler"].step()
        if run:
            run.advance()
    return state


def resume(state, until, directory="run", **options):
    with waypost.Run(directory, state, **options) as run:
        return train(state, range(run.step, until), run)


def assert_as_uninterrupted(state, steps):
    def tensors(of):
        return [(p, of["optimizer"].state[p]) for p in of["model"].parameters()]

    expected = train(make(), range(steps))
    torch.testing.assert_close(tensors(state), tensors(expected), rtol=0, atol=0)
    assert state["scheduler"].get_last_lr() == expected["scheduler"].get_last_lr()


@pytest.mark.parametrize(
    ("names", "rename"),
    [
        (("stem", "fc2"), {"fc1.*": "stem.*"}),
        (("stem", "fc2"), {"model/fc1.*": "model/stem.*"}),
        (("stem", "fc2"), {"*fc1*": "*stem*"}),
        (("stem", "fc2"), {"fc1.weight": "stem.weight", "fc1.bias": "stem.bias"}),
        (("xfc1", "xfc2"), {"*": "x*"}),
        (("fc2", "fc1"), {"fc1.*": "fc2.*", "fc2.*": "fc1.*"}),
    ],
)
def test_one_rule_moves_weights_and_optimizer_state_and_only_once(names, rename):
    resume(make(), 3)
    resume(make(names, seed=1), 5, rename=rename)
    assert_as_uninterrupted(resume(make(names, seed=2), 7, rename=rename), 7)


def test_a_later_refactoring_adds_its_rule_to_the_earlier_one():
    resume(make(), 2)
    resume(make(("stem", "fc2"), seed=1), 4, rename={"fc1.*": "stem.*"})
    both = {"fc1.*": "stem.*", "fc2.*": "head.*"}
    assert_as_uninterrupted(resume(make(("stem", "head"), seed=2), 6, rename=both), 6)


def test_a_rollback_past_the_refactoring_applies_the_rules_again():
    resume(make(), 2)
    state = make(("stem", "fc2"), seed=1)
    with waypost.Run("run", state, rename={"fc1.*": "stem.*"}, every_steps=1) as run:
        train(state, range(2, 4), run)
        run.restore(2)
        assert_as_uninterrupted(state, 2)


def test_a_mismatch_proposes_rules_that_work():
    resume(make(), 3)
    with pytest.raises(waypost.MismatchError, match="Try rename=") as caught:
        resume(make(("stem", "fc2")), 5)
    options = eval(f"dict({str(caught.value).rpartition('Try ')[2].removesuffix('.')})")
    assert_as_uninterrupted(resume(make(("stem", "fc2"), seed=1), 5, **options), 5)


@pytest.mark.parametrize(
    ("rename", "words"),
    [
        ({"fc1.*": "stem.*", "fc9.*": "x.*"}, "matches nothing"),
        ({"fc?.*": r"stem.\2"}, "both model/fc1.weight and model/fc2.weight"),
        ({"fc1.*": "fc2.*"}, "which is taken"),
        ({"fc1.*": "stme.*"}, "model/stme.weight is only in the checkpoint"),
    ],
)
def test_bad_rules_restore_nothing(rename, words):
    resume(make(), 1)
    state = make(("stem", "fc2"), seed=1)
    before = copy.deepcopy(state["model"].state_dict())
    with pytest.raises(waypost.MismatchError, match=words):
        waypost.Run("run", state, rename=rename)
    torch.testing.assert_close(state["model"].state_dict(), before, rtol=0, atol=0)


def test_filters_are_refused_at_once(tmp_path):
    (tmp_path / "rules.txt").write_text("skip fc1.*\n")
    with pytest.raises(waypost.UsageError, match="fresh="):
        waypost.Run("run", make(), rename="rules.txt")


def test_a_rule_leaves_alone_a_model_that_kept_the_name():
    def both(names, seed):
        critic = train(make(seed=seed + 10), range(seed + 1))
        return make(names, seed) | {"critic": critic["model"], "critic_opt": critic["optimizer"]}

    old = resume(both(("fc1", "fc2"), 0), 3)
    new = resume(both(("stem", "fc2"), 1), 5, rename={"fc1.*": "stem.*"})
    assert_as_uninterrupted(new, 5)
    torch.testing.assert_close(
        new["critic_opt"].state_dict()["state"], old["critic_opt"].state_dict()["state"]
    )


def test_moments_are_turned_and_cast_with_their_parameter():
    old, new = resume(make(), 3), make(seed=1)
    new["model"].double()
    rename = {"fc1.weight": Rule(transpose=True), "*": Rule(cast=True)}
    waypost.Run("run", new, rename=rename).close()
    before, after = (state["model"].fc1.weight for state in (old, new))
    assert torch.equal(after, before.T.double())
    moments = new["optimizer"].state[after]["exp_avg"]
    torch.testing.assert_close(moments, old["optimizer"].state[before]["exp_avg"].T.double())


def test_factored_moments_are_not_turned_wrongly():
    resume(make(kind=torch.optim.Adafactor), 1)
    with pytest.raises(waypost.MismatchError, match="cannot be transposed"):
        resume(make(kind=torch.optim.Adafactor), 2, rename={"fc1.weight": Rule(transpose=True)})


def test_gradients_and_entries_are_renamed_too():
    old, new = make(), make(("stem", "fc2"), seed=1)
    resume(old | {"grads": Gradients(old["model"])}, 1)
    new = {"net": new.pop("model"), **new}
    rename = {"model": "net", "fc1.*": "stem.*"}
    waypost.Run("run", new | {"grads": Gradients(new["net"])}, rename=rename).close()
    assert torch.equal(new["net"].stem.weight.grad, old["model"].fc1.weight.grad)


def test_nested_arrays_move_wherever_the_layer_appears():
    def state(layer, value):
        def tree(offset):
            return {layer: {"w": np.full(2, value + offset)}, "out": {"w": np.full(2, -value)}}

        return {"params": tree(0), "opt": ({"mu": tree(1)}, 5 * value)}

    with waypost.Run("run", state("fc1", 1.0)) as run:
        run.advance()
    new = state("stem", 0.0)
    waypost.Run("run", new, rename={"fc1/*": "stem/*"}).close()
    np.testing.assert_equal(new, state("stem", 1.0))


@pytest.mark.parametrize("suffix", ["", "_state_dict"])
@pytest.mark.parametrize("first", ["fc1", "stem"])
def test_a_run_moves_over_from_torch_save(suffix, first):
    old = train(make(), range(3))
    torch.save({name + suffix: old[name].state_dict() for name in old} | {"epoch": 1}, "last.pt")
    options = {"start_from": "last.pt", "rename": {"fc1.*": "stem.*"} if first == "stem" else None}
    for seed, steps in enumerate([range(3, 5), range(5, 7)], 1):
        state = make((first, "fc2"), seed)
        with waypost.Run("run", state, **options) as run:
            train(state, steps, run)
    assert_as_uninterrupted(state, 7)


@pytest.mark.slow
def test_a_run_moves_over_from_lightning():
    import lightning

    class Wrapper(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.parts = make()
            self.net = self.parts["model"]

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            schedule = {"scheduler": self.parts["scheduler"], "interval": "step"}
            return [self.parts["optimizer"]], [schedule]

    batches = [torch.randn(8, 4, generator=torch.Generator().manual_seed(i)) for i in range(3)]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(Wrapper(), torch.utils.data.DataLoader(batches, batch_size=None))
    trainer.save_checkpoint("last.ckpt")

    state = make(seed=1)
    rename = {
        "state_dict/net.*": "model/*",
        "optimizer_states/0": "optimizer",
        "lr_schedulers/0": "scheduler",
    }
    with waypost.Run("run", state, start_from="last.ckpt", rename=rename) as run:
        train(state, range(3, 6), run)
    assert_as_uninterrupted(state, 6)


def test_a_start_that_would_restore_nothing_is_refused_with_the_rule_that_helps():
    weights = make()["model"].state_dict()
    torch.save(weights, "bare.pt")
    for optional in ([], [*make(), *weights]):
        with pytest.raises(waypost.MismatchError, match=r'Try rename=.*"model/') as caught:
            waypost.Run("run", make(seed=1), start_from="bare.pt", optional=optional)
        assert "optional=" not in str(caught.value)


@pytest.mark.parametrize("whole", ["optimizer", "scheduler"])
def test_an_object_that_was_pickled_whole_is_refused_with_advice(whole):
    before = train(make(), range(2))
    torch.save({k: v if k == whole else v.state_dict() for k, v in before.items()}, "last.pt")
    with pytest.raises(waypost.MismatchError, match=rf"{whole} is a whole pickled .*state_dict"):
        waypost.Run("run", make(), start_from="last.pt")
    resume(make(), 2, start_from="last.pt", fresh=whole)


def test_an_optimizer_without_its_model_is_told_to_list_it():
    resume(make(), 1)
    with pytest.raises(waypost.MismatchError, match="its model must be listed beside it"):
        waypost.load_into({"optimizer": make()["optimizer"]}, "run", only="optimizer/*")


def test_the_state_of_another_kind_of_scheduler_gets_a_warning(caplog):
    resume(make(), 1)
    resume(make(), 2)
    assert not caplog.messages
    state = make()
    state["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(state["optimizer"], 10)
    resume(state, 3)
    assert "another kind of scheduler, with ['step_size', 'gamma']" in caplog.text


def test_a_rule_that_was_given_is_not_proposed_again():
    torch.save(make()["model"].state_dict(), "bare.pt")
    with pytest.raises(waypost.MismatchError, match="Try rename=") as caught:
        waypost.Run("run", make(), start_from="bare.pt")
    rule = ast.literal_eval(str(caught.value).rpartition("Try rename=")[2].removesuffix("."))
    with pytest.raises(waypost.MismatchError, match="optional=") as caught:
        waypost.Run("run", make(), start_from="bare.pt", rename=rule)
    assert "Try rename=" not in str(caught.value)
