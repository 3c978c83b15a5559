"""Optimizers, schedulers and modules resume as if nothing had happened."""

import copy
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import waypost
from exactness import assert_resumes_exactly, bits, train
from waypost.torch import DataLoader, Gradients


class Net(nn.Module):
    def __init__(self, order=("first", "second")):
        super().__init__()
        for name in order:
            self.add_module(name, nn.Linear(4, 4))
        self.norm = nn.BatchNorm1d(4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.never_used = nn.Linear(4, 4)

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.first(x)), 0.3)
        return self.frozen(self.second(x))


def with_optimizer(make_model=Net, make_optimizer=optim.AdamW):
    def make():
        model = make_model()
        return {"model": model, "optimizer": make_optimizer(model.parameters())}

    return make


def stepper(shape=(8, 4), dtype=torch.float32):
    def step(state, number):
        batch = torch.randn(shape).to(dtype)

        def closure():
            state["optimizer"].zero_grad()
            loss = (state["model"](batch).float() - 1).square().mean()
            loss.backward()
            return loss

        return state["optimizer"].step(closure)

    return step


STEP = stepper()
OPTIMIZERS = {
    "adagrad": lambda p: optim.Adagrad(p, initial_accumulator_value=0.1),
    "adam": lambda p: optim.Adam(p, lr=torch.tensor(0.01), amsgrad=True),
    "adamw": optim.AdamW,
    "nadam": optim.NAdam,
    "rmsprop": lambda p: optim.RMSprop(p, momentum=0.9, centered=True),
    "sgd": lambda p: optim.SGD(p, lr=0.1, momentum=0.9),
    "lbfgs": lambda p: optim.LBFGS(p, lr=0.1, max_iter=3),
}


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_that_never_stepped_takes_the_saved_state(tmp_path, name, stop):
    assert_resumes_exactly(tmp_path, with_optimizer(Net, OPTIMIZERS[name]), STEP, stop=stop)


def test_tensors_are_named_by_path_and_parameter(tmp_path):
    state = train(with_optimizer(), STEP, 1, tmp_path)
    moment = state["optimizer"].state[state["model"].first.weight]["exp_avg"]
    with waypost.open(tmp_path) as file:
        assert file["optimizer/state/first.weight/exp_avg"].tobytes() == bits(moment)[3]
        assert "model/first.weight" in file


@pytest.mark.parametrize("stop", [0, 3])
def test_lazy_modules_need_no_dummy_input(tmp_path, stop):
    def lazy():
        return nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d(), nn.LazyLinear(2))

    assert_resumes_exactly(tmp_path, with_optimizer(lazy), STEP, stop=stop)


def test_moments_follow_names_when_layers_are_registered_in_another_order(tmp_path):
    expected = train(with_optimizer(), STEP, 7)["model"]
    train(with_optimizer(), STEP, 3, tmp_path)
    swapped = with_optimizer(lambda: Net(("second", "first")))
    assert bits(train(swapped, STEP, 7, tmp_path, seed=5)["model"]) == bits(expected)


def test_one_optimizer_over_two_modules_and_a_loose_parameter(tmp_path):
    def make():
        a, b, scale = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        groups = [{"params": [*a.parameters(), *b.parameters()]}, {"params": [scale], "lr": 0.1}]
        return {"optimizer": optim.Adam(groups), "nets": [a, b], "scale": scale}

    def step(state, number):
        state["optimizer"].zero_grad()
        (nn.Sequential(*state["nets"])(torch.randn(3, 4)) * state["scale"]).sum().backward()
        state["optimizer"].step()

    assert_resumes_exactly(tmp_path, make, step)
    with waypost.open(tmp_path) as file:
        assert {"optimizer/state/nets/1/bias/step", "optimizer/state/scale/step"} <= set(file)


class Momentum(optim.Optimizer):
    def __init__(self, parameters, dtype):
        super().__init__(parameters, {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for p in self.param_groups[0]["params"]:
            moment = self.state[p].setdefault("moment", torch.zeros_like(p, dtype=self.dtype))
            p.sub_(0.01 * moment.mul_(0.9).add_(p.grad))


@pytest.mark.parametrize(
    ("weights", "moments"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_moments_keep_a_dtype_of_their_own(tmp_path, weights, moments):
    make = with_optimizer(lambda: nn.Linear(4, 4).to(weights), lambda p: Momentum(p, moments))
    assert_resumes_exactly(tmp_path, make, stepper(dtype=weights))


def test_sparse_momentum_resumes(tmp_path):
    def step(state, number):
        state["optimizer"].zero_grad()
        state["model"](torch.randint(9, (3,))).square().sum().backward()
        state["optimizer"].step()

    make = with_optimizer(lambda: nn.Embedding(9, 2, sparse=True), OPTIMIZERS["sgd"])
    assert_resumes_exactly(tmp_path, make, step)


SCHEDULERS = {
    "linear": lambda o: lr_scheduler.LinearLR(o, total_iters=5),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=4), lr_scheduler.CosineAnnealingLR(o, 5)], [4]
    ),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1, threshold=0.5),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "multi step": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "swa": lambda o: swa_utils.SWALR(o, 0.05),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("backwards", [False, True])
def test_schedulers_scalers_and_averages_resume_in_any_order(tmp_path, name, backwards):
    def make():
        state = with_optimizer()()
        state["scheduler"] = SCHEDULERS[name](state["optimizer"])
        state["scaler"] = torch.amp.GradScaler("cpu", growth_interval=2)
        state["average"] = swa_utils.AveragedModel(state["model"])
        return dict(reversed(state.items())) if backwards else state

    def step(state, number):
        state["optimizer"].zero_grad()
        loss = state["model"](torch.randn(8, 4)).square().mean()
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optimizer"])
        state["scaler"].update()
        state["scheduler"].step(*[loss.item()] * (name == "plateau"))
        state["average"].update_parameters(state["model"])

    assert_resumes_exactly(tmp_path, make, step)


def test_a_scheduler_may_step_first_after_a_resume(tmp_path):
    def make():
        state = with_optimizer()()
        return state | {"scheduler": lr_scheduler.StepLR(state["optimizer"], 1)}

    train(make, STEP, 3, tmp_path)
    with warnings.catch_warnings(action="error"):
        train(make, STEP, 3, tmp_path)["scheduler"].step()


@pytest.fixture
def process_group(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def compile_inside(model):
    model.first = torch.compile(model.first, backend="eager")
    return model


WRAPPERS = {
    "ddp": lambda model: nn.parallel.DistributedDataParallel(model, find_unused_parameters=True),
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "both": lambda model: WRAPPERS["compiled"](WRAPPERS["ddp"](model)),
    "compiled inside": compile_inside,
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("wrapped_first", [False, True])
def test_wrappers_make_no_difference(tmp_path, process_group, name, wrapped_first):
    makes = [with_optimizer(), with_optimizer(lambda: WRAPPERS[name](Net()))]
    expected = train(makes[0], STEP, 6)
    with torch._dynamo.config.patch(disable=True):
        train(makes[wrapped_first], STEP, 3, tmp_path / "run")
        resumed = train(makes[not wrapped_first], STEP, 6, tmp_path / "run", seed=5)
    assert bits(resumed["optimizer"]) == bits(expected["optimizer"])
    tensors = [list(state["model"].state_dict().values()) for state in (resumed, expected)]
    assert bits(tensors[0]) == bits(tensors[1])


def test_tied_weights_stay_tied_and_are_filled_in_place(tmp_path):
    def tied():
        model = Net()
        model.second.weight = model.first.weight
        return model

    assert_resumes_exactly(tmp_path, with_optimizer(tied), STEP)
    state = with_optimizer(tied)()
    address = state["model"].first.weight.data_ptr()
    waypost.Run(tmp_path, state).close()
    assert state["model"].second.weight.data_ptr() == address


def test_untied_weights_do_not_pass_for_tied_ones(tmp_path):
    train(with_optimizer(), STEP, 1, tmp_path)
    model = Net()
    model.second.weight = model.first.weight
    with pytest.raises(waypost.MismatchError, match="tied"):
        waypost.Run(tmp_path, {"model": model}, optional="optimizer")


class Counting(nn.Linear):
    _version = 7

    def __init__(self):
        super().__init__(4, 4)
        self.calls, self.versions = 0, []

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_and_load_hooks_are_honoured(tmp_path):
    saved = assert_resumes_exactly(tmp_path, with_optimizer(Counting), STEP)["model"]
    model, seen = Counting(), []

    def swap_rows(module, state, prefix, metadata, *rest):
        seen.append((metadata["version"], bits(module.weight) != bits(state["weight"])))
        state["weight"] = state["weight"].flip(0)

    model._version = 8
    model.register_load_state_dict_pre_hook(swap_rows)
    model.register_load_state_dict_post_hook(lambda *_: seen.append("after"))
    waypost.Run(tmp_path, {"model": model}, optional="optimizer").close()
    assert seen == [(7, True), "after"]
    assert bits(model.weight) == bits(saved.weight.flip(0))


def test_optimizer_hooks_see_the_state(tmp_path):
    train(with_optimizer(), STEP, 2, tmp_path)
    state, seen = with_optimizer()(), []
    optimizer = state["optimizer"]
    optimizer.register_load_state_dict_pre_hook(lambda _, packed: seen.append(len(packed["state"])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    waypost.Run(tmp_path, state).close()
    assert seen == [6, 6]


def test_channels_last_moments_keep_their_strides_under_fused_adamw(tmp_path):
    def convolutions():
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1))
        return model.to(memory_format=torch.channels_last)

    make = with_optimizer(convolutions, lambda p: optim.AdamW(p, fused=True))
    optimizer = assert_resumes_exactly(tmp_path, make, stepper((2, 3, 6, 6)))["optimizer"]
    assert all(slots["exp_avg"].stride() == p.stride() for p, slots in optimizer.state.items())


def test_a_save_in_the_middle_of_accumulation_is_exact_with_the_gradients(tmp_path):
    def make():
        state = with_optimizer()()
        return state | {"gradients": Gradients(state["model"])}

    def step(state, number):
        state["model"](torch.randn(8, 4)).square().mean().backward()
        if number % 4 == 3:
            state["optimizer"].step()
            state["optimizer"].zero_grad()

    assert_resumes_exactly(tmp_path, make, step, stop=6, until=9)


def test_training_goes_on_with_new_data_that_starts_afresh_once(tmp_path):
    def maker(size):
        def make():
            data = torch.arange(4.0 * size).reshape(size, 4).sin()
            loader = DataLoader(data, batch_size=4, shuffle=True, seed=0)
            return with_optimizer(Net, optim.Adagrad)() | {"data": loader}

        return make

    def step(state, number):
        state["optimizer"].zero_grad()
        state["model"](next(iter(state["data"]))).square().mean().backward()
        state["optimizer"].step()

    expected = train(maker(40), step, 3)
    with torch.random.fork_rng():
        expected["data"] = maker(60)()["data"]
    for number in range(5):
        step(expected, number)
    train(maker(40), step, 3, tmp_path / "old")
    moves = {"new": {"start_from": tmp_path / "old"}, "old": {}}
    for folder, options in moves.items():
        train(maker(60), step, 5, tmp_path / folder, seed=1, fresh=["data"], **options)
        resumed = train(maker(60), step, 8, tmp_path / folder, seed=2, fresh=["data"], **options)
        assert bits(resumed) == bits(expected)


def test_an_entry_that_one_side_lacks_is_named_with_the_option_that_allows_it(tmp_path):
    saved = train(with_optimizer(), STEP, 2, tmp_path)
    for state, odd in (
        ({"model": Net()}, "optimizer"),
        (with_optimizer()() | {"ema": Net()}, "ema"),
    ):
        before = copy.deepcopy(bits(state))
        with pytest.raises(waypost.MismatchError, match=rf"optional=\['{odd}'\]"):
            waypost.Run(tmp_path, state)
        assert bits(state) == before
        waypost.Run(tmp_path, state, optional=[odd]).close()
        assert bits(state["model"]) == bits(saved["model"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (with_optimizer(lambda: Net().double()), r"first.weight is float32\[4, 4\] in the"),
        (with_optimizer(lambda: Net(("first", "third"))), "third.weight is not in the checkpoint"),
        (with_optimizer(Net, optim.SGD), "AdamW in the checkpoint, but SGD"),
        (with_optimizer(Net, lambda p: optim.AdamW(list(p)[1:])), "optimizes first.weight"),
    ],
)
def test_a_mismatch_is_named_before_anything_changes(tmp_path, make, words):
    train(with_optimizer(), STEP, 2, tmp_path)
    state = make()
    before = bits(state)
    with pytest.raises(waypost.MismatchError, match=words):
        waypost.Run(tmp_path, state)
    assert bits(state) == before


def test_a_rollback_in_the_same_process_repeats_the_same_steps(tmp_path):
    state = with_optimizer()()
    with waypost.Run(tmp_path, state, every_steps=2) as run:
        results = []
        for _ in range(2):
            while run.step < 5:
                STEP(state, run.step)
                run.advance()
            results.append(bits(state))
            run.restore(2)
        assert (run.step, run.restored.step) == (2, 2)
    assert results[0] == results[1]


def test_a_plain_torch_loader_is_refused_with_the_remedy(tmp_path):
    state = {"model": Net(), "data": torch.utils.data.DataLoader(range(4))}
    with pytest.raises(waypost.Error, match=r"data cannot resume.*waypost.torch.DataLoader"):
        waypost.Run(tmp_path, state)
