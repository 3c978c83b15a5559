"""Small folders from torch.distributed.checkpoint: nested, flat, in chunks and as safetensors."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from seed_folders import pack, read_files
from torch.distributed.checkpoint.filesystem import SerializationFormat

from dcp_jobs import Tiles


def seeds(scratch: Path) -> Iterator[bytes]:
    base = torch.arange(24.0).view(2, 3, 4)
    safetensors = {"serialization_format": SerializationFormat.SAFETENSORS}
    cases = [
        ({"a": {"b": base.permute(2, 0, 1), "step": torch.tensor(3)}}, {}, True),
        ({"groups": [{}, {"lr": 0.1}], "pair": (base[0, 0], None)}, {}, True),
        ({"w": Tiles(base.bfloat16(), {0: [1], 2: [3]})}, {}, True),
        ({"w": Tiles(base, {1: [0, 2]})}, {"single_file_per_rank": False}, True),
        ({"w": base, "v": base[:0], "n": 1}, safetensors, True),
        ({"w": base[0], "tree": {"n": 1}}, {}, False),
    ]
    torch.serialization.set_crc32_options(False)
    with warnings.catch_warnings(action="ignore"):
        for number, (state, options, flatten) in enumerate(cases):
            folder = scratch / str(number)
            dcp.save(
                state,
                storage_writer=dcp.FileSystemWriter(folder, **options),
                planner=dcp.DefaultSavePlanner(flatten_state_dict=flatten),
            )
            yield pack(read_files(folder))
    torch.serialization.set_crc32_options(True)
