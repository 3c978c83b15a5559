"""The torch loader finds an initialised process group."""

import datetime
import json
import multiprocessing
import os

import torch
import torch.distributed as dist
from torch.utils import data

from loader_datasets import Draws
from waypost.torch import DataLoader


def indices(loader):
    return [index for batch in loader for index in batch[0].tolist()]


def rank_main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.manual_seed(rank)
    early = DataLoader(Draws(12), 2, shuffle=True)
    dist.init_process_group(
        "gloo",
        f"file://{folder}/store",
        datetime.timedelta(minutes=3),
        world_size=2,
        rank=rank,
    )
    alone, _ = dist.new_subgroups(1)
    loaders = {
        "early": early,
        "default": DataLoader(Draws(12), 2, shuffle=True),
        "whole": DataLoader(Draws(12), 2, group=False),
        "subgroup": DataLoader(Draws(12), 2, group=alone),
        "sampler": DataLoader(
            Draws(12), 2, sampler=data.DistributedSampler(range(12), shuffle=False)
        ),
    }
    result = {name: indices(loader) for name, loader in loaders.items()}
    dist.barrier()
    dist.destroy_process_group()
    result["states"] = [loaders[name].state_dict() for name in ("early", "default", "sampler")]
    (folder / f"{rank}.json").write_text(json.dumps(result))


def test_ranks_share_the_data_once_whatever_their_own_seeds(tmp_path):
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=rank_main, args=(rank, tmp_path)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]

    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    whole = indices(DataLoader(Draws(12), 4, shuffle=True, seed=0))
    for rank, result in enumerate(results):
        assert result["default"] == result["early"] == whole[rank::2]
        assert result["whole"] == result["subgroup"] == list(range(12))
        assert result["sampler"] == list(range(rank, 12, 2))
        assert result["states"] == results[0]["states"]
