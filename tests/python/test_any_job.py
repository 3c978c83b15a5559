"""Jobs that are put together at random resume and roll back as if nothing had happened."""

import random

import pytest
import pytorch_optimizer
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler as schedules
from torch.optim import swa_utils

from exactness import bits
from resuming import Restless, assert_comes_back

UNTIL = 9


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


MODELS = [
    lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)),
    lambda: nn.Sequential(nn.Linear(4, 4), Restless()),
    lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 2)),
    lambda: nn.Sequential(nn.Linear(4, 3), nn.GRU(3, 2), First()),
    tied,
]
OPTIMIZERS = [
    lambda p: optim.SGD(p, 1e-3, momentum=0.9),
    lambda p: optim.AdamW(p, torch.tensor(0.01), amsgrad=True),
    optim.NAdam,
    lambda p: pytorch_optimizer.AdaShift(p, keep_num=2),
    lambda p: pytorch_optimizer.SAM(p, optim.Adam, lr=0.01),
]
WRAPPERS = [
    lambda o: o,
    lambda o: pytorch_optimizer.Lookahead(o, k=2),
    pytorch_optimizer.OrthoGrad,
    lambda o: pytorch_optimizer.OrthoGrad(pytorch_optimizer.Lookahead(o, k=3)),
]
SCHEDULERS = [
    lambda o: None,
    lambda o: schedules.CosineAnnealingLR(o, UNTIL),
    lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.StepLR(o, 2)], [3]),
    lambda o: pytorch_optimizer.CosineScheduler(o, UNTIL + 1, 0.01, warmup_steps=2),
]


class First(nn.Module):
    def forward(self, outputs):
        return outputs[0]


def unfreeze(state):
    state["model"].requires_grad_(True)


def evaluate(state):
    state["model"].train(not state["model"].training)


def halve_the_rate(state):
    state["optimizer"].param_groups[0]["lr"] *= 0.5


def keep_the_best(state):
    state["best"] = {name: each.clone() for name, each in state["model"].state_dict().items()}


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_random_job_comes_back(tmp_path, seed):
    draw = random.Random(seed)
    model, optimizer, wrap, schedule = map(draw.choice, (MODELS, OPTIMIZERS, WRAPPERS, SCHEDULERS))
    events = {draw.randrange(UNTIL): e for e in (unfreeze, evaluate, halve_the_rate, keep_the_best)}
    batches, lists_inner, order = draw.choice([1, 1, 2, 3]), draw.random() < 0.4, draw.random()

    def make():
        state = {"model": model(), "best": None}
        inner = optimizer(state["model"].parameters())
        state["model"][0].bias.requires_grad_(False)
        state["optimizer"] = wrap(inner)
        state["scheduler"] = schedule(state["optimizer"])
        state["average"] = swa_utils.AveragedModel(state["model"][0])
        entries = [*state.items(), *[("inner", inner)] * lists_inner]
        return dict(random.Random(order).sample(entries, len(entries)))

    def step(state, number):
        def closure():
            (loss := state["model"](torch.randn(6, 4)).tanh().square().mean()).backward()
            return loss

        events.get(number, id)(state)
        closure()
        if number % batches == batches - 1:
            state["optimizer"].step(torch.enable_grad()(closure))
            state["optimizer"].zero_grad()
            state["average"].update_parameters(state["model"][0])
            if state["scheduler"]:
                state["scheduler"].step()

    def look(state):
        return bits([state["model"], state["average"], state["best"]])

    stops = sorted(draw.sample(range(UNTIL), 2))
    assert_comes_back(tmp_path, make, step, stops=stops, until=UNTIL, look=look)
