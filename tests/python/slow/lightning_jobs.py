"""A Lightning job that depends on everything which a resume could get wrong."""

import copy
import hashlib
import importlib
import itertools
import os
import random
import signal
import socket
import sys

import numpy as np
import torch
import torch._dynamo  # optimizers import it on first use, which each job would pay for
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import waypost.torch

if missing := os.environ.get("MISSING_PACKAGE"):
    sys.modules[missing] = None
WaypostCheckpoint = importlib.import_module("waypost.lightning").WaypostCheckpoint
pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))
callbacks = pl.callbacks


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size, self.shift = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.randn(4) + self.shift + random.random() + float(np.random.rand())


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size=20):
        self.size = size

    def __iter__(self):
        return (Noisy(self.size)[index] for index in range(self.size))


class Sampled(Stream):
    def __init__(self):
        self.choices = random.Random(0)

    def __iter__(self):
        return (Noisy(20)[self.choices.randrange(20)] for _ in range(8))


class OwnLoader:
    def __iter__(self):
        return iter(DataLoader(Noisy(20), 4))


class CountingLoader:
    def __init__(self):
        self.given = 0

    def __len__(self):
        return 5

    def __iter__(self):
        for _ in range(5 - self.given % 5):
            self.given += 1
            yield torch.arange(4) + self.given, torch.randn(4, 4)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Noisy(20), 4, shuffle=True)


class Data(pl.LightningDataModule):
    def __init__(self, kind, workers, batch_size):
        super().__init__()
        self.kind, self.batch_size = kind, batch_size
        self.workers = {"num_workers": workers, "persistent_workers": workers > 0}
        self.calls, self.weight = 0, 1.0
        self.part = torch.utils.data.Subset(Noisy(99), list(range(20)))

    def train_dataloader(self):
        self.calls += 1
        size, own, workers = self.batch_size, waypost.torch.DataLoader, self.workers
        combine = pl.utilities.CombinedLoader
        weighted = torch.utils.data.WeightedRandomSampler(range(1, 21), 20)
        return {
            "indexed": lambda: own(Noisy(20), size, shuffle=True, seed=1, **workers),
            "unseeded": lambda: own(Noisy(20), size, shuffle=True),
            "stream": lambda: own(Stream(), size, seed=1),
            "two": lambda: [own(Noisy(20), 4, True, seed=1), own(Noisy(8), 4, True, seed=2)],
            "plain": lambda: DataLoader(Noisy(20), size, shuffle=True, **workers),
            "generator": lambda: DataLoader(Noisy(20), size, True, generator=torch.Generator()),
            "weighted": lambda: DataLoader(Noisy(20), size, sampler=weighted),
            "plain stream": lambda: DataLoader(Stream(), size),
            "cycled streams": lambda: [DataLoader(Stream(n), size) for n in (8, 20)],
            "longest": lambda: combine([DataLoader(Stream(n), size) for n in (20, 8)], "max_size"),
            "stateful": stateful_loader,
            "own class": OwnLoader,
            "counting": CountingLoader,
            "rotated": lambda: DataLoader(self.part, size),
            "mined": self.mined,
            "growing": self.growing,
        }[self.kind]()

    def mined(self):
        self.trainer.lightning_module.net[0](torch.ones(4))
        return DataLoader(Noisy(20), 4)

    def growing(self):
        size = 12 + 4 * self.trainer.current_epoch + 4 * self.calls
        return DataLoader(torch.utils.data.Subset(Noisy(99), torch.randperm(size).tolist()), 4)

    def val_dataloader(self):
        if self.kind == "rotated":
            return DataLoader(Sampled(), 4)
        if self.kind == "stream":
            return waypost.torch.DataLoader(Noisy(12), 4)
        indices = torch.randperm(20)[:12].tolist() if self.kind == "growing" else range(12)
        return DataLoader(torch.utils.data.Subset(Noisy(20), indices), 4, **self.workers)


class Model(pl.LightningModule):
    def __init__(self, record, monitor):
        super().__init__()
        self.record, self.monitor = record, monitor
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        self.batches_ended = 0

    def loss(self, batch):
        indices, x = batch
        return (self.net(x)[:, 0] - indices / 20).square().mean() * (1 + self.batches_ended / 100)

    def training_step(self, batch, index):
        parts = list(filter(None, batch)) if isinstance(batch[0], list | tuple) else [batch]
        loss = sum(map(self.loss, parts))
        rate = self.optimizers().param_groups[0]["lr"]
        samples = [part[0].tolist() for part in parts]
        self.record(
            "batch", self.current_epoch, index, self.global_step, samples, rate, loss.item()
        )
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def on_train_start(self):
        self.record("first weights", whole(self.state_dict()["net.3.bias"]).tolist())

    def on_train_batch_end(self, *_):
        self.batches_ended += 1

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.record("validation", self.global_step, batch[0].tolist(), self.loss(batch).item())
        self.log("val_loss", self.loss(batch))
        self.log("distance", abs(self.global_step - 10.0))

    def on_train_epoch_end(self):
        self.record("epoch end", self.current_epoch, torch.rand(()).item())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["batches_ended"] = self.batches_ended

    def on_load_checkpoint(self, checkpoint):
        self.batches_ended = checkpoint["batches_ended"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        # With this threshold no score is an improvement, so each call of it changes the rate.
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.9, 0, 0.999)
        return [optimizer], [
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
            {"scheduler": plateau, "monitor": self.monitor},
        ]


class Augmenting(Model):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1] + torch.rand(4)

    def on_train_batch_end(self, *_):
        self.batches_ended += torch.rand(()).item()


class Fetching(Model):
    def training_step(self, dataloader_iter):
        batches = [batch for batch, _, _ in itertools.islice(dataloader_iter, 2)]
        return super().training_step(batches, 0)

    def log(self, *args, **named):
        super().log(*args, **named, batch_size=4)


class Peeking(Model):
    def on_validation_end(self):
        if self.trainer.train_dataloader:
            next(iter(self.trainer.train_dataloader))


class Tuned(Model):
    def __init__(self, record, monitor):
        def unless_tuning(*event):
            if self.trainer.checkpoint_callback:
                record(*event)

        super().__init__(unless_tuning, monitor)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.lr, 0.9)


class Hooked(Model):
    """Keeps nothing in a state_dict."""

    def __init__(self, *args):
        super().__init__(*args)
        self.error = torchmetrics.MeanMetric()

    def on_train_start(self):
        self.losses = []
        nn.init.normal_(self.net[3].weight)
        self.optimizers().param_groups[0]["lr"] *= 2

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.shift += 1
        self.trainer.datamodule.weight *= 0.9
        if self.current_epoch == 1:
            self.trainer.accumulate_grad_batches = 2
            self.net[1].eval()
            self.net[0].requires_grad_(False)

    def training_step(self, batch, index):
        loss = super().training_step(batch, index) * self.trainer.datamodule.weight
        self.losses.append(loss.detach())
        self.error(loss.detach())
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss * sum(self.losses)

    def on_train_epoch_end(self):
        self.record("epoch end", self.trainer.callback_metrics["error"].item())


class Replacing(Tuned):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


class Teacher(callbacks.EarlyStopping):
    def __init__(self):
        super().__init__("distance", patience=9)
        self.updates = 0

    def on_train_start(self, trainer, pl_module):
        self.net, self.last_step = copy.deepcopy(pl_module.net), trainer.global_step

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.updates += trainer.global_step - self.last_step
        self.last_step = trainer.global_step
        for mine, theirs in zip(self.net.parameters(), pl_module.parameters(), strict=True):
            mine.data.lerp_(theirs.data, 1 / (1 + self.updates))
            theirs.data.lerp_(mine.data, 0.1)


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_start(self, *_):
        moments = [state["exp_avg"] for state in self.optimizers().state.values()]
        weights = self.optimizers().param_groups[0]["params"]
        assert {type(each).__name__ for each in (*weights, *moments)} == {"DTensor"}


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            loss = self.loss(batch)
            self.manual_backward(loss)
            optimizer.step()
        self.record("batch", index, self.global_step, batch[0].tolist(), loss.item())

    def configure_optimizers(self):
        return [torch.optim.Adam(self.net[layer].parameters()) for layer in (0, 3)]


class Split(Model):
    def configure_model(self):
        from torch.distributed.tensor import Replicate, parallel

        style = parallel.ColwiseParallel(output_layouts=Replicate())
        parallel.parallelize_module(self.net[0], self.device_mesh["tensor_parallel"], style)

    def on_train_batch_start(self, batch, index):
        first, second = self.all_gather(batch[1])
        assert torch.equal(first, second) and type(self.net[0].weight).__name__ == "DTensor"


class Interrupter(pl.Callback):
    def __init__(self, saver, kill_after, terminate_in, stop_in):
        self.saver, self.kill_after = saver, kill_after
        self.terminate_in, self.stop_in = terminate_in, stop_in
        self.batches = 0

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.batches += 1
        pl_module.batches_ended += self.batches / 10
        if self.batches == self.terminate_in:
            os.killpg(0, signal.SIGTERM)
        if self.batches == self.stop_in:
            trainer.should_stop = True

    def on_train_batch_end(self, trainer, *_):
        if self.saver and self.saver.run and self.saver.run.step == self.kill_after:
            self.saver.run.wait()
            trainer.strategy.barrier()
            os.killpg(0, signal.SIGKILL)


class Meddler(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.fit_loop.epoch_loop.batch_progress.current.ready += 1


class LaterRateFinder(callbacks.LearningRateFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, pl_module)


NOISE = np.random.default_rng(0)


class Rotates(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.part.indices = NOISE.permutation(99)[:20].tolist()


class Swaps(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.part = Noisy(24)


EXTRAS = {
    "swaps": Swaps,
    "rotates": Rotates,
    "average": lambda: callbacks.EMAWeightAveraging(decay=0.9),
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({1: 2}),
    "early stop": lambda: callbacks.EarlyStopping("distance", patience=2),
    "threshold": lambda: callbacks.EarlyStopping("distance", stopping_threshold=6),
    "highest": lambda: callbacks.EarlyStopping("distance", patience=9, mode="max"),
    "top two": lambda: callbacks.ModelCheckpoint("own", monitor="distance", save_top_k=2),
    "every four": lambda: callbacks.ModelCheckpoint("own", every_n_train_steps=4, save_top_k=-1),
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", (), ["weight"], amount=0.2),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.1, 2),
    "finetuning": lambda: callbacks.BackboneFinetuning(1),
    "rate finder": lambda: callbacks.LearningRateFinder(1e-4, 0.01, 15),
    "later rate finder": lambda: LaterRateFinder(1e-4, 0.01, 15),
    "meddler": Meddler,
    "teacher": Teacher,
}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def start_ranks():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    child = os.fork()
    os.environ["LOCAL_RANK"] = "0" if child else "1"
    return child


def pretend_to_run(trainer, name):
    """These strategies need a GPU, so the refusal meets one that only passes for their kind."""
    own, kind = type(trainer.strategy), getattr(pl.strategies, name)

    class Pretends(pl.Callback):
        def setup(self, trainer, pl_module, stage):
            trainer.strategy.__class__ = type(name, (own,), {"__class__": kind})

    trainer.callbacks.insert(0, Pretends())


def fit_folds(folder, record, folds):
    points = torch.utils.data.TensorDataset(torch.arange(12), torch.randn(12, 4))
    first, last = (torch.utils.data.Subset(points, range(at, at + 8)) for at in (0, 4))
    odd, even = (
        {"sampler": torch.utils.data.SubsetRandomSampler(range(at, 12, 2))} for at in (1, 0)
    )
    choices = [(first, {}, 0.1), (last, {}, 0.1), (first, {}, 0.2)]
    choices += [(points, odd, 0.1), (points, even, 0.1)]
    for dataset, order, rate in (copy.deepcopy(choices[fold]) for fold in folds):
        module = Tuned(record, None)
        module.lr = rate
        trainer = pl.Trainer(
            max_epochs=1, callbacks=[WaypostCheckpoint(folder / "run")], logger=False
        )
        trainer.fit(module, DataLoader(dataset, 4, **order))


def job(
    folder,
    record,
    run=None,
    model="Model",
    data="indexed",
    workers=0,
    batch_size=4,
    lr=0.01,
    monitor="val_loss",
    extra=None,
    kill_after=None,
    terminate_in=None,
    stop_in=None,
    saves=True,
    ckpt_path=None,
    tune=False,
    release=None,
    all_ranks=False,
    validate_best=False,
    unreachable=None,
    **options,
):
    if "folds" in options:
        return fit_folds(folder, record, options["folds"])
    if options.get("devices") == 2 and not start_ranks() and not all_ranks:
        record = lambda *_: None  # noqa: E731
    pl.seed_everything(0)
    module = globals()[model](record, monitor)
    module.lr = lr
    run = {"every_steps": 1} if run is None else run
    name = "run" if run.get("shared", True) else f"node-{os.environ['LOCAL_RANK']}"
    saver = WaypostCheckpoint(folder / name, **run) if saves else None
    extras = [EXTRAS[extra]()] if extra else []
    if model == "Sharded":
        options["strategy"] = pl.strategies.ModelParallelStrategy(options["devices"], 1)
    if model == "Split":
        options["strategy"] = pl.strategies.ModelParallelStrategy(1, 2)
    if release:
        sys.modules["lightning"].__version__ = release
    if extra == "finetuning":
        module.backbone = module.net[0]
    trainer = pl.Trainer(
        callbacks=[
            *[saver] * saves,
            Interrupter(saver, kill_after, terminate_in, stop_in),
            *extras,
        ],
        enable_checkpointing=saves,
        accelerator="cpu",
        logger=False,
        enable_model_summary=False,
        **{"max_epochs": 3, **options},
    )
    if unreachable:
        pretend_to_run(trainer, unreachable)
    data = Data(data, workers, batch_size)
    if tune:
        pl.tuner.Tuner(trainer).lr_find(module, data, min_lr=1e-4, max_lr=0.01, num_training=15)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    record("metrics", {name: value.item() for name, value in trainer.callback_metrics.items()})
    record("best path", getattr(trainer.checkpoint_callback, "best_model_path", None))
    if validate_best:
        record("best", trainer.validate(module, data, ckpt_path="best"))
    if not saves:
        trainer.save_checkpoint(folder / "lightning.ckpt")
    weights = b"".join(whole(value).numpy().tobytes() for value in module.state_dict().values())
    record("weights", hashlib.sha256(weights).hexdigest())
    if options.get("devices") == 2 and trainer.is_global_zero:
        assert os.wait()[1] == 0
