"""An Accelerate loop that can be killed at any time. Run it again, and it goes on exactly.

accelerate launch examples/train_accelerate.py runs/accelerate
"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import waypost

EPOCHS = 5


def main(directory: str) -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2)
    set_seed(0)
    x = torch.randn(256, 8)
    loader = DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), 16, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

    state = dict(model=model, optimizer=optimizer, scheduler=scheduler, data=loader, epoch=0)
    with waypost.Run(directory, state, every_steps=4, keep_last=2) as run:
        while state["epoch"] < EPOCHS:
            for inputs, targets in loader:
                with accelerator.accumulate(model):
                    loss = nn.functional.mse_loss(model(inputs), targets)
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    run.advance(loss=loss)
            state["epoch"] += 1
    accelerator.print(f"Step {run.step}: {sum(p.sum().item() for p in model.parameters())}")


if __name__ == "__main__":
    main(sys.argv[1])
