"""Trains a small network on scikit-learn's digits. Kill it at any moment and start it again: it
ends with the same weights, bit for bit.

    python examples/digits.py runs/digits
"""

import logging
import random
import sys

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import waypost
from waypost.torch import DataLoader

EPOCHS = 10


class NoisyDigits(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index] + 0.1 * torch.randn(64), int(self.labels[index])


def main(folder: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    training = NoisyDigits(images[:1500], labels[:1500])

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(training, batch_size=32, shuffle=True, num_workers=2, seed=0)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, EPOCHS * len(loader))
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler, data=loader)

    with waypost.Run(folder, state, every_steps=100, keep_last=2, keep_best="error") as run:
        for epoch in loader.epochs(EPOCHS):
            model.train()
            for x, y in loader:
                loss = nn.functional.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                run.advance(loss=loss)
            model.eval()
            with torch.no_grad():
                error = (model(images[1500:]).argmax(1) != labels[1500:]).float().mean()
            print(f"epoch {epoch + 1}: {1 - error:.1%} of unseen digits right", flush=True)
            run.save(error=error)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/digits")
