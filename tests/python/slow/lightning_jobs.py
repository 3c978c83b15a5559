"""A Lightning job that depends on everything which a resume could get wrong."""

import hashlib
import os
import random
import signal
import socket

import lightning.pytorch as pl
import numpy as np
import torch
import torch._dynamo  # optimizers import it on first use, which each job would pay for
from lightning.pytorch import callbacks
from torch import nn
from torch.optim import lr_scheduler

import waypost.torch
from waypost.lightning import WaypostCheckpoint


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.randn(4) + random.random() + float(np.random.rand())


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy(20)[index] for index in range(20))


class Data(pl.LightningDataModule):
    def __init__(self, kind, workers):
        super().__init__()
        self.kind, self.workers = kind, workers

    def train_dataloader(self):
        if self.kind == "plain":
            return torch.utils.data.DataLoader(Noisy(20), 4, shuffle=True)
        if self.kind == "stream":
            return waypost.torch.DataLoader(Stream(), 4, seed=1)
        main = waypost.torch.DataLoader(
            Noisy(20), 4, shuffle=True, num_workers=self.workers, seed=1
        )
        if self.kind == "two":
            return [main, waypost.torch.DataLoader(Noisy(8), 4, True, seed=2)]
        return main

    def val_dataloader(self):
        kind = waypost.torch if self.kind == "stream" else torch.utils.data
        return kind.DataLoader(Noisy(12), 4)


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
        parts = batch if isinstance(batch[0], list | tuple) else [batch]
        loss = sum(map(self.loss, parts))
        rate = self.optimizers().param_groups[0]["lr"]
        samples = [part[0].tolist() for part in parts]
        self.record(
            "batch", self.current_epoch, index, self.global_step, samples, rate, loss.item()
        )
        self.log("loss", loss, on_epoch=True)
        return loss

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
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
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
        pl_module.net[0].bias.data += self.batches / 1000
        if self.batches == self.terminate_in:
            os.killpg(0, signal.SIGTERM)
        if self.batches == self.stop_in:
            trainer.should_stop = True

    def on_train_batch_end(self, trainer, *_):
        if self.saver and self.saver.run and self.saver.run.step == self.kill_after:
            self.saver.run.wait()
            trainer.strategy.barrier()
            os.killpg(0, signal.SIGKILL)


def start_ranks():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    child = os.fork()
    os.environ["LOCAL_RANK"] = "0" if child else "1"
    return child


def job(
    folder,
    record,
    run=None,
    model="Model",
    data="indexed",
    workers=0,
    monitor="val_loss",
    extra=None,
    kill_after=None,
    terminate_in=None,
    stop_in=None,
    saves=True,
    ckpt_path=None,
    **options,
):
    if options.get("devices") == 2 and not start_ranks():
        record = lambda *_: None  # noqa: E731
    pl.seed_everything(0)
    module = globals()[model](record, monitor)
    run = {"every_steps": 1} if run is None else run
    saver = WaypostCheckpoint(folder / "run", **run) if saves else None
    extras = {
        None: [],
        "average": [callbacks.EMAWeightAveraging(decay=0.9)],
        "accumulation": [callbacks.GradientAccumulationScheduler({1: 2})],
        "early stop": [callbacks.EarlyStopping("distance", patience=2)],
        "threshold": [callbacks.EarlyStopping("distance", stopping_threshold=6)],
        "pruning": [callbacks.ModelPruning("l1_unstructured")],
        "swa": [callbacks.StochasticWeightAveraging(0.1)],
        "finetuning": [callbacks.BackboneFinetuning()],
    }[extra]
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
    trainer.fit(module, Data(data, workers), ckpt_path=ckpt_path)
    if not saves:
        trainer.save_checkpoint(folder / "lightning.ckpt")
    weights = b"".join(value.numpy().tobytes() for value in module.state_dict().values())
    record("weights", hashlib.sha256(weights).hexdigest())
    if options.get("devices") == 2 and trainer.is_global_zero:
        assert os.wait()[1] == 0
