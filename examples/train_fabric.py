"""A Fabric loop that can be killed at any time. Run it again, and it goes on exactly.

fabric run --devices 2 examples/train_fabric.py runs/fabric
"""

import sys

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

import waypost

EPOCHS = 5


def main(directory: str) -> None:
    fabric = Fabric()
    fabric.seed_everything(0)
    autoencoder = nn.Sequential(nn.Dropout(0.2), nn.Linear(16, 4), nn.Tanh(), nn.Linear(4, 16))
    model, optimizer = fabric.setup(autoencoder, torch.optim.Adam(autoencoder.parameters(), 0.01))
    loader = fabric.setup_dataloaders(DataLoader(torch.rand(256, 16), 16, shuffle=True))

    state = dict(model=model, optimizer=optimizer, data=loader, epoch=0)
    with waypost.Run(directory, state, every_steps=4, keep_last=2) as run:
        while state["epoch"] < EPOCHS:
            for points in loader:
                optimizer.zero_grad()
                loss = nn.functional.l1_loss(model(points), points)
                fabric.backward(loss)
                optimizer.step()
                run.advance(loss=loss)
            state["epoch"] += 1
    fabric.print(f"Step {run.step}: {autoencoder[-1].weight.sum().item()}")


if __name__ == "__main__":
    main(sys.argv[1])
