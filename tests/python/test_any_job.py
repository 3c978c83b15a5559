"""Jobs that are put together at random resume and roll back as if nothing had happened."""

import random
from collections import defaultdict, deque

import pytest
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


class Delayed(optim.Optimizer):
    """As AdaShift, it has a deque in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure):
        for each in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            recent = self.state[each].setdefault("recent", deque(maxlen=2))
            recent.append(each.grad.clone())
            each.sub_(recent[0], alpha=self.param_groups[0]["lr"])


class Sharing(optim.Optimizer):
    """As SAM, it shares its groups with an optimizer that has a state of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base = optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self, closure):
        self.base.step(closure)


class Forwarding(optim.Optimizer):
    """As Accelerate's and Fabric's, it skips the constructor."""

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)
    defaults = property(lambda self: self.inner.defaults)

    def __init__(self, inner):
        self.inner = inner

    def step(self, closure):
        self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


class Lookahead(Forwarding):
    state = None

    def __init__(self, inner):
        self.inner, self.state, self.count = inner, defaultdict(dict), 0

    def step(self, closure):
        self.inner.step(closure)
        self.count += 1
        for each in self.param_groups[0]["params"] if self.count % 2 else ():
            slow = self.state[each].setdefault("slow", each.detach().clone())
            each.data.copy_(slow.lerp_(each.data, 0.5))


class WarmUp:
    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = 0.001 * self.count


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
    Delayed,
    Sharing,
]
WRAPPERS = [
    lambda o: o,
    Lookahead,
    Forwarding,
    lambda o: Forwarding(Lookahead(o)),
]
SCHEDULERS = [
    lambda o: None,
    lambda o: schedules.CosineAnnealingLR(o, UNTIL),
    lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step)),
    lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.StepLR(o, 2)], [3]),
    WarmUp,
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
