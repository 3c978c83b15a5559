"""What training changes outside any state_dict comes back."""

import copy
import itertools
import logging
import random
import time
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils

import waypost
from exactness import bits, steps, train
from resuming import Restless, assert_comes_back, deep_bits, descend, with_adam
from waypost._attributes import Searched


def test_attributes_of_every_kind_come_back(tmp_path):
    assert_comes_back(tmp_path, lambda: with_adam(Restless()), descend)


class Ring(list):
    def __init__(self):
        self.place = 0


@dataclass
class Tally:
    field: int = 0

    def __post_init__(self):
        self.extra, self.table = 0, defaultdict(lambda: defaultdict(lambda: 1))


def test_containers_of_the_programs_own_keep_their_attributes(tmp_path):
    def step(state, number):
        state["w"] += 1
        state["ring"].append(state["ring"].place)
        state["ring"].place += state["tally"].extra
        state["tally"].extra += state["tally"].table["row"][number]
        state["tally"].field += state["tally"].extra

    def make():
        return {"w": torch.ones(1), "ring": Ring(), "tally": Tally()}

    assert_comes_back(tmp_path, make, step)


class Labelled(torch.Tensor):
    pass


def test_a_tensor_subclass_comes_back_with_its_class_and_attributes(tmp_path):
    def step(state, number):
        state["last"] = torch.randn(2).as_subclass(Labelled)
        state["last"].label = number

    def look(state):
        return deep_bits(state), state["last"].label

    assert_comes_back(
        tmp_path, lambda: {"w": torch.ones(1), "last": None}, step, until=6, stops=(3, 5), look=look
    )
    assert waypost.load(tmp_path, step=5)["last"].label == 4


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, torch.compile, torch.jit.script])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_frozen_layers_and_modes_come_back(tmp_path, wrap):
    def make():
        model = two_layers()
        model[0].requires_grad_(False)
        return with_adam(wrap(model))

    def step(state, number):
        first, norm, _, last = [m for m in state["model"].modules() if not [*m.children()]]
        if number in (1, 4):
            first.weight.requires_grad_(True), norm.train(number == 4)
        if number == 4:
            last.bias.requires_grad_(False)
        descend(state)

    with torch._dynamo.config.patch(disable=True):
        assert_comes_back(tmp_path, make, step, look=lambda state: bits(state["model"]))


class Agent:
    """Its state_dict forgets nearly everything."""

    def __init__(self):
        self.net, self.target = nn.Linear(4, 1), nn.Linear(4, 1)
        self.scale = nn.Parameter(torch.ones(()))
        self.optimizer = torch.optim.Adam([*self.net.parameters(), self.scale], 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler, self.epsilon = torch.amp.GradScaler("cpu", growth_interval=2), 1.0

    def learn(self):
        x = torch.randn(8, 4) * self.epsilon
        self.optimizer.zero_grad()
        loss = (self.scale * self.net(x) - self.target(x).detach()).square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer), self.scaler.update(), self.scheduler.step()
        self.target.weight.data.lerp_(self.net.weight.data, 0.1)
        self.epsilon *= 0.9


class StatefulAgent(Agent):
    def state_dict(self):
        return {"net": self.net.state_dict()}

    def load_state_dict(self, state):
        self.net.load_state_dict(state["net"])


@pytest.mark.parametrize("cls", [Agent, StatefulAgent])
def test_what_an_object_owns_comes_back(tmp_path, cls):
    assert_comes_back(tmp_path, lambda: {"agent": cls()}, lambda state, _: state["agent"].learn())


class Average:
    """As torch_ema's: it refers to the parameters weakly, and loading replaces its list."""

    def __init__(self, model):
        self.sources, self.updates = [weakref.ref(each) for each in model.parameters()], 0
        self.shadows = [each.detach().clone() for each in model.parameters()]

    def state_dict(self):
        return {"shadows": self.shadows}

    def load_state_dict(self, state):
        self.shadows = copy.deepcopy(state["shadows"])


def test_an_average_keeps_its_warm_up(tmp_path):
    def make():
        model = nn.Linear(4, 1)
        return with_adam(model, average=Average(model))

    def step(state, number):
        descend(state)
        (average := state["average"]).updates += 1
        for shadow, source in zip(average.shadows, average.sources, strict=True):
            shadow.lerp_(source().detach(), 1 / average.updates)

    assert_comes_back(tmp_path, make, step)


def test_a_parameter_that_only_the_optimizer_holds_comes_back(tmp_path):
    def make():
        return {"optimizer": torch.optim.Adam([nn.Parameter(torch.randn(3))], 0.1)}

    def step(state, number):
        state["optimizer"].zero_grad()
        state["optimizer"].param_groups[0]["params"][0].square().sum().backward()
        state["optimizer"].step()

    assert_comes_back(tmp_path, make, step)


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("clear_first", [True, False])
def test_only_gradients_that_no_step_has_used_are_saved(tmp_path, to_none, clear_first):
    def step(state, number):
        if clear_first and number % 3 == 0:
            state["optimizer"].zero_grad(to_none)
        state["model"](torch.randn(8, 4)).square().mean().backward()
        if number % 3 == 2:
            state["optimizer"].step()
            if not clear_first:
                state["optimizer"].zero_grad(to_none)

    assert_comes_back(tmp_path, lambda: with_adam(two_layers()), step, stops=(4, 6), until=9)
    for stop, expected in ((4, 6), (6, 0)):
        with waypost.open(tmp_path, step=stop) as reader:
            assert sum(name.endswith(".grad") for name in reader) == expected


def test_a_model_in_which_nothing_else_changed_stores_only_its_buffers_and_those_once(tmp_path):
    model = nn.Linear(4, 1)
    model.register_buffer("table", torch.randn(1 << 21), persistent=False)
    state = with_adam(model)
    train(lambda: state, descend, 3, tmp_path, every_steps=1)
    with waypost.open(tmp_path) as reader:
        extra = [name for name in reader if not name.startswith(("model/", "optimizer/"))]
    assert extra == ["__attributes__/model/values/table"]
    assert waypost.checkpoints(tmp_path)[-1].new_bytes < 1 << 20
    waypost.load_into(with_adam(nn.Linear(4, 1)), tmp_path)


class SetsUpLate(nn.Linear):
    def __init__(self, how):
        super().__init__(4, 1)
        self.how, self.ready, self.warm, self.calls, self.helper = how, False, False, 0, None
        self.began = time.time()

    def forward(self, x):
        if not self.ready:
            self.ready = True
            if self.how == "hook":
                self.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
            else:
                self.helper = torch.tanh if self.how == "function" else Writer()
        self.calls, self.began = self.calls + 1, time.time()
        self.warm = self.warm or self.calls == 2
        return super().forward((self.helper or torch.sin)(x)) * (1 + self.warm)


class Writer:
    def __init__(self):
        self.log = logging.getLogger("writer")

    def __call__(self, x):
        return x.cos()


@pytest.mark.parametrize("how", ["function", "object"])
def test_set_up_behind_a_flag_runs_again(tmp_path, how):
    assert_comes_back(tmp_path, lambda: with_adam(SetsUpLate(how)), descend, look=bits)


def test_a_hook_that_is_registered_behind_a_flag_is_registered_again(tmp_path):
    train(lambda: with_adam(SetsUpLate("hook")), descend, 3, tmp_path)
    model = train(lambda: with_adam(SetsUpLate("hook")), descend, 4, tmp_path)["model"]
    assert (len(model._forward_pre_hooks), model.calls, model.warm) == (1, 4, True)


class TwoGuards(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.scaled, self.act, self.ready = False, None, False

    def forward(self, x):
        if not self.scaled:
            self.scaled, self.weight.data = True, self.weight.data / x.std()
        if self.act is None:
            self.act = torch.tanh
        if not self.ready:
            self.ready, self.other = True, torch.sin
        return super().forward(self.other(self.act(x)))


def test_a_flag_that_changes_beside_a_set_up_but_does_not_guard_it_comes_back(tmp_path):
    assert_comes_back(tmp_path, lambda: with_adam(TwoGuards()), descend, look=bits)


class Reader:
    """Loading does not put it as it was, but as it would be had it started there."""

    def __init__(self, iterates):
        self.first, self.read, self.iterates, self.numbers = 0, 0, iterates, None

    def take(self):
        if self.iterates and self.numbers is None:
            self.numbers = itertools.count(self.first)
        self.read += 1
        return next(self.numbers) if self.iterates else self.first + self.read

    def state_dict(self):
        return {"first": self.first + self.read}

    def load_state_dict(self, state):
        self.first, self.read, self.numbers = state["first"], 0, None


@pytest.mark.parametrize("iterates", [False, True])
def test_an_object_with_a_way_back_of_its_own_is_not_thrown_off(tmp_path, iterates):
    def step(state, number):
        state["taken"].append(state["reader"].take())

    def make():
        return {"w": torch.ones(1), "reader": Reader(iterates), "taken": []}

    assert_comes_back(tmp_path, make, step, look=lambda state: state["taken"])


@pytest.mark.parametrize("tied_first", [False, True])
def test_weights_that_training_ties_or_unties_come_back_so(tmp_path, tied_first):
    def make():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if tied_first:
            model[1].weight = model[0].weight
        return with_adam(model)

    def step(state, number):
        first, second = state["model"]
        if number == 1 and tied_first:
            second.weight = nn.Parameter(first.weight.detach().clone())
            state["optimizer"].add_param_group({"params": [second.weight]})
        elif number == 1:
            second.weight = first.weight
        descend(state)

    assert_comes_back(tmp_path, make, step)


def densify(state, number):
    points, optimizer = state["model"], state["optimizer"]
    if number % 2:
        old = points.weight
        points.weight = nn.Parameter(torch.cat([old, old[:1] + 0.1]).detach())
        points.out_features += 1
        slots = optimizer.state.pop(old)
        for key in "exp_avg", "exp_avg_sq":
            slots[key] = torch.cat([slots[key], torch.zeros(1, 4)])
        optimizer.state[points.weight] = slots
        optimizer.param_groups[0]["params"] = [points.weight]
    descend(state)


class Points:
    def __init__(self):
        self.weight, self.out_features = nn.Parameter(torch.randn(2, 4)), 2

    def parameters(self):
        return [self.weight]

    def __call__(self, x):
        return x @ self.weight.T


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 2, bias=False), Points])
def test_parameters_that_grow_come_back(tmp_path, make):
    assert_comes_back(tmp_path, lambda: with_adam(make()), densify)


def add_layer(state, number):
    if number in (1, 4):
        state["model"].append(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        state["optimizer"].add_param_group({"params": state["model"][-1].parameters(), "lr": 0.1})
    descend(state)


def add_group(state, number):
    if number in (1, 4):
        state["optimizer"].add_param_group({"params": state["model"][number // 2 + 1].parameters()})
    descend(state)


def first_layer_only():
    model = two_layers()
    return {"model": model, "optimizer": torch.optim.Adam(model[0].parameters())}


def replace_head(state, number):
    if number == 2:
        state["model"][3] = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
        state["optimizer"] = torch.optim.Adam(state["model"].parameters(), 0.1)
    descend(state)


def switch_optimizer(state, number):
    if number == 2:
        state["optimizer"] = torch.optim.SGD(state["model"].parameters(), 0.1, momentum=0.9)
        state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 2)
    descend({name: entry for name, entry in state.items() if entry is not None})


def start_average(state, number):
    descend(state)
    if number == 1:
        state["average"] = swa_utils.AveragedModel(state["model"])
        state["pool"].append(copy.deepcopy(state["model"]))
        state["scale"], state["teacher"] = nn.Parameter(torch.ones(1)), None
    if number >= 1:
        state["average"].update_parameters(state["model"])


def with_nothing_yet():
    return with_adam(two_layers(), average=None, scale=None, pool=[], teacher=nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("make", "step", "stops"),
    [
        (lambda: with_adam(nn.Sequential(nn.Linear(4, 4))), add_layer, (3, 5)),
        (first_layer_only, add_group, (1, 3, 5)),
        (lambda: with_adam(two_layers()), replace_head, (3, 5)),
        (lambda: with_adam(two_layers(), scheduler=None), switch_optimizer, (3, 5)),
        (with_nothing_yet, start_average, (3, 5)),
    ],
)
def test_what_training_adds_comes_back(tmp_path, make, step, stops):
    assert_comes_back(tmp_path, make, step, stops=stops)


def test_a_refused_resume_takes_back_the_shapes_that_it_tried(tmp_path):
    def make():
        return with_adam(nn.Sequential(nn.Linear(4, 4)))

    train(make, add_layer, 3, tmp_path)
    state = make() | {"new": torch.ones(1)}
    before = deep_bits(state)
    with pytest.raises(waypost.MismatchError, match="new is not in the checkpoint"):
        waypost.Run(tmp_path, state)
    assert deep_bits(state) == before


def with_closure(state):
    average = swa_utils.get_ema_multi_avg_fn(0.9)
    state["average"] = swa_utils.AveragedModel(state["model"], multi_avg_fn=average)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: prune.l1_unstructured(state["model"][0], "weight", 0.5),
        lambda state: parametrize.register_parametrization(state["model"][0], "weight", nn.Tanh()),
        with_closure,
    ],
)
def test_what_cannot_be_rebuilt_is_refused_early_with_advice_that_works(tmp_path, change):
    def make():
        return with_adam(two_layers(), average=None)

    def step(state, number):
        if number == 2:
            change(state)
        descend(state)
        if state["average"]:
            state["average"].update_parameters(state["model"])

    def remake():
        state = make()
        change(state)
        return state

    with pytest.raises(waypost.UsageError, match="make the same change before it opens"):
        train(make, step, 9, tmp_path, every_steps=4)
    assert steps(tmp_path) == [4]
    state = make()
    before = deep_bits(state)
    with pytest.raises(waypost.MismatchError, match="make the same change before it opens"):
        waypost.Run(tmp_path, state)
    assert deep_bits(state) == before
    assert bits(train(remake, step, 7, tmp_path, seed=1)) == bits(train(make, step, 7))


@pytest.mark.parametrize("norm", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_model_that_begins_reparametrized_resumes(tmp_path, norm):
    assert_comes_back(tmp_path, lambda: with_adam(norm(nn.Linear(4, 4))), descend, look=bits)


def test_what_cannot_be_saved_is_refused_after_the_save_and_inexact_lets_it_be(tmp_path):
    def make():
        return with_adam(nn.Linear(4, 1))

    def step(state, number):
        state["model"].labels = np.array([None])
        descend(state)

    with pytest.raises(waypost.UsageError, match=r"inexact=\['model/labels'\]"):
        train(make, step, 5, tmp_path, every_steps=2)
    assert steps(tmp_path) == [2]
    with pytest.raises(waypost.MismatchError, match=r"inexact=\['model/labels'\]"):
        waypost.Run(tmp_path, make())
    resumed = train(make, step, 5, tmp_path, inexact="model/labels")
    assert bits(resumed) == bits(train(make, step, 5))


def test_an_iterator_is_refused_as_the_run_opens(tmp_path):
    model = nn.Linear(4, 1)
    model.turns = itertools.cycle("ab")
    with pytest.raises(waypost.UsageError, match="model/turns cannot be saved"):
        waypost.Run(tmp_path, {"model": model})
    waypost.Run(tmp_path, {"model": model}, inexact="model.turns").close()


def test_inexact_attributes_are_left_as_the_script_makes_them(tmp_path):
    train(lambda: with_adam(Restless()), descend, 3, tmp_path)
    model = train(lambda: with_adam(Restless()), descend, 3, tmp_path, inexact="*/stats")["model"]
    assert (model.calls, model.stats.count) == (3, 0)


def test_attributes_follow_a_renamed_layer(tmp_path):
    def maker(name):
        return lambda: {"model": nn.ModuleDict({name: Restless()})}

    def step(state, number):
        next(state["model"].children())(torch.randn(2, 4))

    expected = train(maker("new"), step, 6)
    train(maker("old"), step, 3, tmp_path)
    resumed = train(maker("new"), step, 6, tmp_path, rename={"old.*": "new.*"})
    assert deep_bits(resumed) == deep_bits(expected)


def test_parameters_can_still_be_swapped_while_a_run_is_open(tmp_path):
    with waypost.Run(tmp_path, state := with_adam(nn.Linear(4, 1))) as run:
        run.save()
        torch.utils.swap_tensors(state["model"].bias, nn.Parameter(torch.ones(1)))
    assert state["model"].bias == 1


class Finalized:
    def __del__(self):
        pass


def test_no_checkpoint_makes_an_object_that_would_run_code(tmp_path):
    with waypost.Run(tmp_path, state := {"w": torch.ones(1), "thing": None}) as run:
        state["thing"] = Finalized()
        with pytest.raises(waypost.UsageError, match="cannot be rebuilt"):
            run.save()
    with pytest.raises(waypost.MismatchError, match="cannot make it"):
        waypost.Run(tmp_path, {"w": torch.ones(1), "thing": None})


def test_a_run_that_is_opened_again_on_the_same_objects_still_knows_the_script(tmp_path):
    def make():
        state = with_adam(Restless())
        return state | {
            "scheduler": torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.9)
        }

    state = train(make, descend, 2, tmp_path)
    with pytest.raises(ZeroDivisionError), waypost.Run(tmp_path, state) as run:
        descend(state)
        run.advance(loss=1 / 0)
    train(lambda: state, descend, 4, tmp_path)
    assert deep_bits(train(make, descend, 7, tmp_path)) == deep_bits(train(make, descend, 7))


def test_an_adapter_searches_a_dataset_but_not_its_rows(tmp_path):
    def make():
        dataset = torch.utils.data.Dataset()
        dataset.rows, dataset.strength = [{"x": torch.ones(1)} for _ in range(2000)], 0
        return {"w": torch.ones(1), "data": Searched(dataset, data=True)}

    def step(state, number):
        state["data"].target.strength += 1

    train(make, step, 2, tmp_path)
    assert train(make, step, 3, tmp_path)["data"].target.strength == 3
    with waypost.open(tmp_path) as reader:
        assert list(reader) == ["w"]


class Shuffler:
    """Its state has the generator as that was when the epoch began, and forgets the noise."""

    def __init__(self):
        self.draws, self.place, self.noise = random.Random(0), 0, 1.0
        self.began = self.draws.getstate()

    def batches(self):
        while True:
            self.began, order = self.draws.getstate(), self.draws.sample(range(4), 4)
            while self.place < 4:
                self.place, self.noise = self.place + 1, self.noise / 2
                yield order[self.place - 1] + self.noise
            self.place = 0

    def state_dict(self):
        return {"began": self.began, "place": self.place}

    def load_state_dict(self, state):
        self.began, self.place = state["began"], state["place"]
        self.draws.setstate(self.began)


class Skipper:
    """It goes through all the draws again."""

    def __init__(self):
        self.draws, self.count, self.skip = random.Random(0), 0, 0

    def batches(self):
        for self.count in itertools.count(1):
            if (draw := self.draws.random()) and self.count > self.skip:
                yield draw

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.skip = state["count"]


@pytest.mark.parametrize("is_iterable", [False, True])
@pytest.mark.parametrize("cls", [Shuffler, Skipper])
def test_a_source_keeps_its_own_way_back_and_gains_what_it_forgot(tmp_path, cls, is_iterable):
    cls = type("Iterable", (cls,), {"__iter__": cls.batches}) if is_iterable else cls
    taken = []
    for stop in (2, 6, 11):
        with waypost.Run(tmp_path, state := {"w": torch.ones(1), "data": cls()}) as run:
            for batch in itertools.islice(state["data"].batches(), stop - run.step):
                taken.append(batch)
                run.advance()
    assert taken == list(itertools.islice(cls().batches(), 11))


def test_readings_of_any_clock_are_no_edits(tmp_path):
    def read_clocks(state, number=0):
        state["model"].when, state["model"].ticks = datetime.now(), time.time_ns()
        return state

    for stop in (1, 2):
        train(lambda: read_clocks(with_adam(nn.Linear(4, 1))), read_clocks, stop, tmp_path)
    assert steps(tmp_path) == [1, 2]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_mapped_file_and_what_cannot_be_saved_stay_the_scripts_until_they_change(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(9))

    def make():
        model = nn.Linear(4, 1)
        model.tokens = np.load(tmp_path / "tokens.npy", mmap_mode="r")
        model.edges, model.names = torch.eye(4).to_sparse_csr(), np.array(["cat", None])
        return with_adam(model)

    assert_comes_back(tmp_path / "run", make, descend, look=bits)
    with waypost.open(tmp_path / "run") as reader:
        assert not [name for name in reader if "tokens" in name]
    for name, change in {"names": lambda a: a.fill("dog"), "edges": lambda a: a.mul_(2)}.items():
        with waypost.Run(tmp_path / name, state := make()) as run:
            change(getattr(state["model"], name))
            with pytest.raises(waypost.UsageError, match=f"model/{name} cannot be saved"):
                run.save()


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def test_containers_that_training_makes_keep_their_class_and_bound(tmp_path):
    def step(state, number):
        descend(state)
        state["rows"] += [Dotted(number=number), Ring()]
        if number == 4:
            state["recent"] = deque(state["recent"], maxlen=4)
        state["recent"].append(number)

    def look(state):
        return [(type(row), vars(row)) for row in state["rows"]], repr(state["recent"])

    def make():
        return with_adam(nn.Linear(4, 1), rows=[], recent=deque(maxlen=1))

    assert_comes_back(tmp_path, make, step, look=look)


def swap_activation(state):
    state["model"][2] = nn.GELU()


def insert_layer(state):
    state["model"].insert(2, nn.Linear(4, 4))


def swap_scheduler(state):
    state["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(state["optimizer"], 0.5)


def prune_for_good(state):
    prune.remove(prune.l1_unstructured(state["model"][0], "weight", 0.5), "weight")


def replace_head_twice(state):
    for _ in range(2):
        state["model"][3] = nn.Linear(4, 1)
        state["optimizer"].add_param_group({"params": state["model"][3].parameters()})


@pytest.mark.parametrize(
    "change", [swap_activation, insert_layer, swap_scheduler, prune_for_good, replace_head_twice]
)
def test_what_training_replaces_comes_back_and_goes_back(tmp_path, change):
    heads = []

    def make():
        state = with_adam(two_layers())
        heads.append(state["model"][3])
        return state | {"scheduler": torch.optim.lr_scheduler.LinearLR(state["optimizer"])}

    def step(state, number):
        if number == 4:
            change(state)
        state["orders"] = [
            *state["orders"],
            [name for name, _ in state["model"].named_parameters()],
        ]
        descend(state)

    def look(state):
        return bits([state["model"], state["orders"]])

    assert_comes_back(tmp_path, lambda: make() | {"orders": []}, step, look=look)


def test_a_rollback_to_a_layer_that_is_no_more_is_refused_with_advice_that_works(tmp_path):
    with waypost.Run(tmp_path, state := with_adam(two_layers())) as run:
        expected = bits(state)
        run.save()
        del state["model"][3]
        before = deep_bits(state)
        with pytest.raises(waypost.MismatchError, match=r"(?s)model/3 has been .* resume=STEP"):
            run.restore(0)
        assert deep_bits(state) == before
    with waypost.Run(tmp_path, state := with_adam(two_layers()), resume=0):
        assert bits(state) == expected


def test_a_parameter_that_only_a_variable_holds_may_not_join_an_optimizer(tmp_path):
    with waypost.Run(tmp_path, state := with_adam(nn.Linear(4, 1))) as run:
        scale = nn.Parameter(torch.ones(1))
        state["optimizer"].add_param_group({"params": [scale]})
        with pytest.raises(waypost.UsageError, match="a parameter that the state does not hold"):
            run.save()


def test_a_schedule_with_a_function_from_training_is_refused_with_advice_that_works(tmp_path):
    def schedule(state, base):
        optimizer = state["optimizer"]
        state["scheduler"] = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: base**n)
        return state

    def make(base=0.9):
        return schedule(with_adam(nn.Linear(4, 1)), base)

    def step(state, number):
        descend(schedule(state, 0.5) if number == 2 else state)

    with pytest.raises(waypost.UsageError, match="make the same change before it opens"):
        train(make, step, 3, tmp_path)
    with pytest.raises(waypost.MismatchError, match="make the same change before it opens"):
        waypost.Run(tmp_path, make())
    assert bits(train(lambda: make(0.5), step, 6, tmp_path)) == bits(train(make, step, 6))
