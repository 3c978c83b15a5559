"""GPT-2 small with AdamW, and what every benchmark needs to time it."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn


class Gpt2(nn.Module):
    """124 million parameters in 148 tensors. With AdamW's two moments that is 1.49 GB."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(768)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.places.weight[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.norm(x) @ self.tokens.weight.T


class Workload:
    def __init__(self, layers: int = 12) -> None:
        torch.manual_seed(0)
        self.model = Gpt2(layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self) -> None:
        tokens = torch.randint(50257, (1, 65))
        self.optimizer.zero_grad(set_to_none=False)
        nn.functional.cross_entropy(self.model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
        self.optimizer.step()

    def tensors(self) -> dict[str, torch.Tensor]:
        """The same state as one flat dict, which is the form that suits every peer best."""
        flat = dict(self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            flat |= {f"{name}.{key}": slot for key, slot in self.optimizer.state[parameter].items()}
        return flat

    def change(self) -> None:
        """Touches every page, more quickly than a step."""
        for tensor in self.tensors().values():
            tensor.view(-1)[::1024] += 1

    def checksum(self) -> list[int]:
        return [
            int(t.view(-1).view(torch.int32).sum(dtype=torch.int32))
            for t in self.tensors().values()
        ]


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def spread(values: list[float], digits: int = 2) -> str:
    """The median and the range."""
    if not values:
        return ""
    low, middle, high = (
        f"{v:.{digits}f}" for v in (min(values), statistics.median(values), max(values))
    )
    return f"{middle} ({low}-{high})"


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def on_descriptors(paths: list[Path], action: Callable[[int], object]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def evict(folder: Path) -> None:
    on_descriptors(files_in(folder), lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def cache(folder: Path) -> None:
    buffer = bytearray(4 << 20)
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


@contextmanager
def arguments(description: str | None, rounds: int) -> Iterator[Any]:
    """The command line, with a scratch folder on the disk that is to be measured."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--only", nargs="*", help="rows whose names contain one of these")
    parser.add_argument("--chart", type=Path, help="where to write a chart, if there is one")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="waypost-bench-", dir=given.folder) as scratch:
        given.folder = Path(scratch).resolve()
        yield given
