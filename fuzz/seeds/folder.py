from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf
import torch
from seed_folders import pack, read_files

from foreign_files import write_gguf, write_shards

TENSORS = {"a": np.ones(2, "f4"), "b": np.zeros((1, 3), "f4")}


def safetensors_shards(folder: Path) -> None:
    write_shards(folder, TENSORS)


def torch_shards(folder: Path) -> None:
    torch.save({"a": torch.ones(2)}, folder / "a.bin")
    (folder / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "a.bin"}}')


def split_gguf(folder: Path) -> None:
    write_gguf(folder / "model.gguf", TENSORS, split_max_tensors=1)


def tensorflow_state(folder: Path) -> None:
    tf.train.Checkpoint(a=tf.Variable([1.0])).save(str(folder / "mödel"))


def several(folder: Path) -> None:
    np.savez(folder / "a.npz", **TENSORS)
    (folder / "b.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "c.meta").write_text("<!DOCTYPE html>")


def hdf5(folder: Path) -> None:
    h5py.File(folder / "model.weights.h5", "w").close()


def seeds(scratch: Path) -> Iterator[bytes]:
    for write in (safetensors_shards, torch_shards, split_gguf, tensorflow_state, several, hdf5):
        folder = scratch / write.__name__
        folder.mkdir()
        write(folder)
        yield pack(read_files(folder))
