"""Saving on several ranks, beside torch.distributed.checkpoint (DCP).

The state is GPT-2 small with AdamW's moments, 1.49 GB, as DTensors sharded by rows. A time is that
of the slowest rank. Both tools sync their files. The first round is a warm-up and is not counted.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones

import waypost

# Starts a save, and returns the function that waits until it is durable.
Saver = Callable[[], Callable[[], object]]


def gpt2_state(scale: float, replicated: bool) -> dict[str, Any]:
    layer = {
        "ln_1": [768],
        "attn.c_attn": [768, 2304],
        "attn.c_proj": [768, 768],
        "ln_2": [768],
        "mlp.c_fc": [768, 3072],
        "mlp.c_proj": [3072, 768],
    }
    shapes = {"wte": [50257, 768], "wpe": [1024, 768], "ln_f.weight": [768], "ln_f.bias": [768]}
    for i in range(12):
        for name, shape in layer.items():
            shapes |= {f"h.{i}.{name}.weight": shape, f"h.{i}.{name}.bias": shape[-1:]}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def tensor(rows: int, *rest: int) -> torch.Tensor:
        shape = (max(1, round(rows * scale)), *rest)
        return (
            torch.ones(shape)
            if replicated
            else ones(shape, device_mesh=mesh, placements=[Shard(0)])
        )

    return {
        f"{part}.{name}": tensor(*shape)
        for part in ("model", "exp_avg", "exp_avg_sq")
        for name, shape in shapes.items()
    }


def savers(state: dict[str, Any], folder: Path, runs: list[waypost.Run]) -> dict[str, Saver]:
    # DCP's background thread needs a group that the caller is not using.
    group = dist.new_group(backend="gloo")
    stager = DefaultStager(StagingOptions(False, False, False, False))

    def ours(run: waypost.Run) -> Saver:
        def save() -> Callable[[], object]:
            run.advance()
            return run.wait

        return save

    def writer() -> dcp.FileSystemWriter:
        return dcp.FileSystemWriter(folder / "dcp", sync_files=True)

    def dcp_async() -> Callable[[], object]:
        future: Any = dcp.async_save(
            state, storage_writer=writer(), process_group=group, async_stager=stager
        )
        return future.result

    def dcp_blocking() -> Callable[[], object]:
        dcp.save(state, storage_writer=writer(), process_group=group)
        return lambda: None

    return {
        "Waypost": ours(runs[0]),
        "DCP `async_save`, reused stager": dcp_async,
        "Waypost, `background=False`": ours(runs[1]),
        "DCP `save`": dcp_blocking,
    }


def measure(save: Saver, state: dict[str, Any], folder: Path) -> list[float]:
    for tensor in state.values():
        tensor.add_(1)
    dist.barrier()
    start = time.perf_counter()
    wait = save()
    pause = time.perf_counter() - start
    wait()
    times = torch.tensor([pause, time.perf_counter() - start])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        for saved in [*folder.glob("dcp"), *folder.glob("*/*-step-*")]:
            shutil.rmtree(saved)
        os.sync()
    return times.tolist()


def spread(seconds: tuple[float, ...]) -> str:
    return f"{statistics.median(seconds):.3f} ({min(seconds):.3f}-{max(seconds):.3f})"


def rank_main(rank: int, size: int, folder: Path, arguments: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", module="torch")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
    state = gpt2_state(arguments.scale, arguments.replicated)
    with (
        waypost.Run(folder / "background", state, every_steps=1) as background,
        waypost.Run(folder / "blocking", state, every_steps=1, background=False) as blocking,
    ):
        tools = savers(state, folder, [background, blocking])
        _warm_up, *rounds = [
            [measure(save, state, folder) for save in tools.values()]
            for _ in range(arguments.rounds + 1)
        ]
    gigabytes = sum(tensor.numel() * tensor.itemsize for tensor in state.values()) / 1e9
    for name, times in zip(tools, zip(*rounds, strict=True), strict=True):
        pause, durable = map(spread, zip(*times, strict=True))
        if rank == 0:
            print(f"| {size} | {gigabytes:.2f} | {name} | {pause} | {durable} |", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="build", help="where to write")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the state's size")
    parser.add_argument(
        "--replicated", action="store_true", help="plain tensors, equal on all ranks"
    )
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(f"The median and range of {arguments.rounds} interleaved rounds\n")
    print(
        "| Ranks | GB | Saved by | Pause, s | Until durable, s |\n|---|---|---|---|---|", flush=True
    )
    for size in arguments.ranks:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            torch.multiprocessing.start_processes(
                rank_main, (size, Path(folder).absolute(), arguments), size, start_method="fork"
            )


if __name__ == "__main__":
    main()
