"""Every optimizer and scheduler that torch.optim and pytorch_optimizer ship. Run with -s for the
counts."""

import inspect
import warnings
from collections import defaultdict
from functools import partial

import pytorch_optimizer
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import waypost
from exactness import bits, train
from resuming import assert_comes_back

STOPS, UNTIL = (2, 7), 13
CANNOT_RUN = {"CPUOffloadOptimizer": "needs CUDA", "DeMo": "needs einops"}

# What a constructor needs, and short periods, so that these few steps pass through each phase.
ARGUMENTS = {
    "num_iterations": UNTIL,
    "num_data": 64,
    "total_steps": UNTIL + 1,
    "t_max": UNTIL,
    "T_max": UNTIL,
    "T_0": 4,
    "step_size": 3,
    "step_size_up": 3,
    "milestones": [3, 9],
    "first_cycle_steps": 5,
    "max_lr": 0.02,
    "base_lr": 0.001,
    "swa_lr": 0.002,
    "lr_lambda": lambda step: 0.9,
    "patience": 1,
    "warmup_steps": 3,
    "update_proj_gap": 3,
    "precondition_frequency": 3,
    "preconditioning_compute_steps": 3,
    "start_preconditioning_step": 3,
    "keep_num": 3,
    "k": 3,
    "base_optimizer": optim.Adam,
}


def build(cls, **given):
    names = {*inspect.signature(cls.__init__).parameters}
    if "kwargs" in names and not issubclass(cls, optim.Optimizer):
        names |= {*inspect.signature(cls.__base__.__init__).parameters}
    return cls(**{name: value for name, value in (ARGUMENTS | given).items() if name in names})


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def make_optimizer(cls):
    model, name = network(), cls.__name__
    if name == "SparseAdam":
        model = nn.Embedding(8, 4, sparse=True)
    elif cls in (optim.Muon, pytorch_optimizer.SpectralSphere):
        model = nn.Linear(8, 4, bias=False)
    parameters = list(model.parameters())
    if (
        name in ("Muon", "AdaMuon", "AdaGO", "NorMuon", "MuonClip", "DistributedMuon")
        and cls is not optim.Muon
    ):
        parameters = [{"params": [p], "use_muon": p.dim() == 2} for p in parameters]
    inner = optim.Adam(model.parameters(), 0.01)
    given = {"params": parameters, "model": model, "optimizer": inner, "model_or_params": model}
    if name == "SaRA":
        given |= {"threshold": 0.2, "lr": 0.01}
    if name == "GSAM":
        rates = build(pytorch_optimizer.LinearScheduler, optimizer=inner)
        rho = pytorch_optimizer.ProportionScheduler(rates, max_lr=0.02)
        given |= {"base_optimizer": inner, "rho_scheduler": rho}
    optimizer = build(cls, **given)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return {"model": model, "optimizer": optimizer}


def step_optimizer(state, number):
    model, optimizer = state["model"], state["optimizer"]
    name = type(optimizer).__name__
    batch = torch.randint(8, (6,)) if name == "SparseAdam" else torch.randn(6, 8)
    second_order = name in ("AdaHessian", "SophiaH")

    def loss():
        return (model(batch) - 1).square().mean()

    def closure():
        model.zero_grad()
        (value := loss()).backward(create_graph=second_order)
        return value

    if name in ("LOMO", "AdaLOMO"):
        return optimizer.fused_backward(loss(), 0.01)
    if name == "GSAM":
        optimizer.set_closure(lambda output, _: (output - 1).square().mean(), batch, None)
        return optimizer.step()
    if name == "PCGrad":
        optimizer.pc_backward([loss(), model(batch).abs().mean()])
        return optimizer.step()
    if name == "SafeFP16Optimizer":
        optimizer.zero_grad()
        optimizer.backward(loss(), update_main_grads=True)
        return optimizer.step()
    closure()
    with torch.no_grad():
        return optimizer.step(torch.enable_grad()(closure))


def make_scheduler(cls):
    model = network()
    optimizer = optim.SGD(model.parameters(), 0.01, momentum=0.9)
    given = {"optimizer": optimizer, "gamma": 0.9}
    if "schedulers" in inspect.signature(cls).parameters:
        inner = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        given |= {"schedulers": inner, "milestones": [4]}
    if cls is pytorch_optimizer.ProportionScheduler:
        rates = build(pytorch_optimizer.CosineScheduler, **given)
        return dict(model=model, optimizer=optimizer, scheduler=build(cls, lr_scheduler=rates))
    return dict(model=model, optimizer=optimizer, scheduler=build(cls, **given))


def step_scheduler(state, number):
    loss, scheduler = step_optimizer(state, number), state["scheduler"]
    if isinstance(scheduler, pytorch_optimizer.ProportionScheduler):
        scheduler.lr_scheduler.step()
        state["optimizer"].param_groups[0]["momentum"] = scheduler.step() / 4
    else:
        scheduler.step(*[loss.item()] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))


def classes(modules, wanted):
    found = {each for module in modules for each in vars(module).values() if inspect.isclass(each)}
    usable = (
        each
        for each in found
        if wanted(each) and not inspect.isabstract(each) and each.__name__ not in CANNOT_RUN
    )
    return sorted(usable, key=lambda each: (each.__name__, each.__module__))


def is_optimizer(cls):
    steps = issubclass(cls, optim.Optimizer) or cls.__name__ == "PCGrad"
    return steps and cls is not optim.Optimizer


def is_scheduler(cls):
    name = cls.__name__
    return (
        hasattr(cls, "step")
        and not is_optimizer(cls)
        and cls is not optim.Optimizer
        and not name.endswith("LRScheduler")
    )


def weights(state):
    return bits(list(state["model"].parameters()))


def sweep(folder, found, make, step):
    verdicts = defaultdict(list)
    for number, cls in enumerate(found):
        job = partial(make, cls)
        try:
            assert weights(train(job, step, UNTIL)) != weights(train(job, step, 0))
        except Exception as error:
            verdicts["does not train without Waypost"].append(f"{cls.__name__}: {error!r}")
            continue
        try:
            options = {"stops": STOPS, "until": UNTIL, "look": weights}
            assert_comes_back(folder / str(number), job, step, **options)
            verdicts["exact"].append(cls.__name__)
        except waypost.Error as error:
            verdicts["refused"].append(f"{cls.__name__}: {error}")
        except Exception as error:
            verdicts["wrong"].append(f"{cls.__name__}: {error!r}"[:200])
    print(len(found), {verdict: len(names) for verdict, names in verdicts.items()})
    print(
        *(line for key, lines in verdicts.items() if key != "exact" for line in [key, *lines]),
        sep="\n",
    )
    assert verdicts.keys() <= {"exact", "refused"}
    assert len(verdicts["refused"]) < 0.03 * len(found)


def test_every_optimizer_resumes_and_rolls_back_exactly(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    found = classes([optim, pytorch_optimizer, pytorch_optimizer.optimizer], is_optimizer)
    try:
        with warnings.catch_warnings(action="ignore"):
            sweep(tmp_path, found, make_optimizer, step_optimizer)
    finally:
        torch.distributed.destroy_process_group()


def test_every_scheduler_resumes_and_rolls_back_exactly(tmp_path):
    found = classes([lr_scheduler, swa_utils, pytorch_optimizer], is_scheduler)
    sweep(tmp_path, found, make_scheduler, step_scheduler)
