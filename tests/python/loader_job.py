"""A small training job with dropout and augmentation. As a script, it waits to be signalled."""

import json
import multiprocessing
import os
import random
import signal
import sys

import numpy as np
import torch
from torch import nn
from torch.utils import data

import waypost
from waypost.torch import DataLoader

EPOCHS = 3
STEPS = 4 * EPOCHS


class Augmented(data.Dataset):
    def __init__(self, length=14):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        x = torch.full((4,), index / 10) + torch.randn(4) * random.random()
        return x + float(np.random.standard_normal()), index % 2


class Interrupted(Exception):
    pass


def stop_at(event):
    def hook(now, run):
        if now == event:
            run.save()
            raise Interrupted

    return hook


def train(directory, hook=lambda now, run: None, *, seed=0, loader=None, **options):
    """Returns the whole history and the final weights. ``hook`` sees "start", steps and epochs."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if loader is None:
        loader = DataLoader(Augmented(), 4, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    validation = data.DataLoader(Augmented(4), 2)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}
    state["history"] = []

    with waypost.Run(directory, state, **options) as run:
        hook("start", run)
        for epoch in range(loader.epoch, EPOCHS):
            for x, y in loader:
                loss = nn.functional.cross_entropy(model(x * np.random.standard_normal()), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                state["history"].append([x.tolist(), scheduler.get_last_lr(), random.random()])
                if run.step % 5 == 0:
                    state["history"].append([model(x).sum().item() for x, _ in validation])
                run.advance()
                hook(run.step, run)
            scheduler.step()
            state["history"].append(f"end of {epoch}")
            hook(f"end of {epoch}", run)
    return [state["history"], [weight.tolist() for weight in model.parameters()]]


def main(directory, pause, sender):
    def hook(now, run):
        if now == int(pause):
            run.wait()
            print(
                json.dumps([child.pid for child in multiprocessing.active_children()]), flush=True
            )
            if sender == "itself":
                os.killpg(0, signal.SIGTERM)
                for child in multiprocessing.active_children():
                    child.join()
            else:
                sys.stdin.readline()

    loader = DataLoader(Augmented(), 4, shuffle=True, seed=0, num_workers=1, prefetch_factor=1)
    print(json.dumps(train(directory, hook, loader=loader, every_steps=5)))


if __name__ == "__main__":
    main(*sys.argv[1:])
