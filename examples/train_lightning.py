"""A Lightning job that can be killed at any time. Run it again, and it goes on exactly.

python examples/train_lightning.py runs/spirals
"""

import argparse
import math
from typing import Any

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from waypost.lightning import WaypostCheckpoint


class Spirals(torch.utils.data.Dataset):
    """Points on three spiral arms, with new noise in each epoch."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        arm, radius = index % 3, index / self.size
        angle = 2 * math.pi * arm / 3 + 4 * radius
        point = radius * torch.tensor([math.cos(angle), math.sin(angle)])
        return point + 0.02 * torch.randn(2), arm


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 3))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, arms = batch
        loss = nn.functional.cross_entropy(self.net(points), arms)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        points, arms = batch
        self.log("val_loss", nn.functional.cross_entropy(self.net(points), arms), prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()

    pl.seed_everything(0)
    saver = WaypostCheckpoint(
        arguments.directory, every_steps=25, keep_last=2, keep_best="val_loss"
    )
    trainer = pl.Trainer(max_epochs=arguments.epochs, callbacks=[saver], devices=1, logger=False)
    trainer.fit(
        Classifier(),
        DataLoader(Spirals(1200), batch_size=32, shuffle=True),
        DataLoader(Spirals(300), batch_size=100),
    )
    best = saver.run.best
    print(f"Best: step {best.step}, val_loss {best.metrics['val_loss']}")


if __name__ == "__main__":
    main()
