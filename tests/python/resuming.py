"""Stops, resumes and rolls back a job, and compares all that it holds with an unbroken run."""

import dataclasses
import logging
import random
from collections import Counter, defaultdict, deque, namedtuple
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

import waypost
from exactness import bits, seed_everything, train


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    reward: float


Pair = namedtuple("Pair", "before after")


class Slotted:
    __slots__ = ("count", "later", "total")

    def __init__(self):
        self.count, self.total = 0, np.zeros(2)


class Restless(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.calls, self.warm, self.phase, self.doomed = 0, False, "first", 1
        self.seen, self.counts, self.groups = set(), Counter(), defaultdict(list)
        self.recent, self.last, self.stats = deque(maxlen=3), None, Slotted()
        self.features = torch.randn(4)
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.register_buffer("first", None)
        self.draws, self.coin = torch.Generator().manual_seed(1), random.Random(2)
        self.choices = [Slotted(), Slotted()]
        self.chosen, self.log = self.choices[0], logging.getLogger("restless")
        self.by_parameter, self.by_id = {}, {id(self.weight): torch.zeros(1)}

    def forward(self, inputs):
        x = inputs.detach()
        self.calls += 1
        self.warm, self.phase = self.calls > 2, f"phase {self.calls // 4}"
        self.seen.add(self.calls % 5)
        self.counts[self.phase] += 1
        self.groups[self.warm].append(x[0, 0].item())
        self.recent.append(Pair(Sample(x[0], self.coin.random()), self.last))
        self.last, self.mean = x[1].clone(), self.mean * 0.9 + x.mean(0)
        self.stats.count += 1
        self.stats.total += 1
        self.chosen = self.choices[self.calls % 2]
        self.chosen.count += self.calls
        self.by_parameter[self.bias] = self.by_parameter.get(self.bias, 0) + 1
        self.by_id[id(self.weight)] += 1
        if self.calls == 2:
            self.first, self.stats.later, self.added = x[0].clone(), Slotted(), 1
        if self.calls == 4:
            del self.doomed
        noise = torch.rand(1, generator=self.draws) + self.by_id[id(self.weight)]
        return super().forward(inputs * self.features + self.mean + noise) * self.calls


def deep_bits(value, seen=()):
    """``bits`` of an object's attributes too. It shares no code with the search."""
    if id(value) in seen or (callable(value) and not hasattr(value, "state_dict")):
        return None
    seen = (*seen, id(value))
    if isinstance(value, torch.Tensor):
        return type(value).__name__, value.requires_grad and value.is_leaf, bits(value)
    if isinstance(value, torch.optim.Optimizer):
        groups = value.param_groups
        slots = [getattr(value, "state", {}).get(p) or None for g in groups for p in g["params"]]
        return deep_bits([groups, slots], seen)
    if isinstance(value, Mapping):
        items = {str(k) if isinstance(k, str) else i: v for i, (k, v) in enumerate(value.items())}
        return {k: deep_bits(v, seen) for k, v in items.items() if "hook" not in str(k)}
    if isinstance(value, list | tuple | deque):
        return type(value).__name__, [deep_bits(item, seen) for item in value]
    if dataclasses.is_dataclass(value) or type(value).__module__.startswith(
        ("test_", "resuming", "torch.nn")
    ):
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        kept = sorted(name for name in names if hasattr(value, name))
        return type(value).__name__, deep_bits({n: getattr(value, n) for n in kept}, seen)
    if isinstance(value, torch.Generator | random.Random):
        return bits(value.get_state() if isinstance(value, torch.Generator) else value.getstate())
    return bits(value) if hasattr(value, "state_dict") or not hasattr(value, "__dict__") else None


def assert_comes_back(folder, make, step, *, stops=(3, 5), until=8, look=deep_bits, **options):
    """Each later lifetime has other seeds. The last one also rolls back to the first stop."""
    expected = look(train(make, step, until))
    for seed, stop in enumerate(stops):
        train(make, step, stop, folder, seed=seed, **options)
    seed_everything(99)
    state = make()
    with waypost.Run(folder, state, **options) as run:
        for way in ("resumed", "rolled back"):
            while run.step < until:
                step(state, run.step)
                run.advance()
            assert look(state) == expected, way
            run.restore(stops[0])
    return state


def descend(state, number=0, width=4):
    state["optimizer"].zero_grad()
    (state["model"](torch.randn(8, width)) - 1).square().mean().backward()
    state["optimizer"].step()
    if "scheduler" in state:
        state["scheduler"].step()


def with_adam(model, **more):
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01), **more}
