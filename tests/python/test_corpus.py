"""Files from real frameworks and other people, against the values that their own readers gave.

Small files that the test writes are checked in the same way, with or without the corpus. The
summary of a run says when the corpus was absent.
"""

import hashlib
import re
import subprocess
import tempfile
import zipfile

import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch

import waypost
from corpus import CASES, FOLDER
from foreign_files import write_gguf, write_shards, write_small_bundle

VALUE = np.array(1.0, "float32")


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["v"] = VALUE


def write_keras(path):
    with zipfile.ZipFile(path, "w") as archive, tempfile.TemporaryFile() as weights:
        write_hdf5(weights)
        weights.seek(0)
        archive.writestr("model.weights.h5", weights.read())


def save_torch(path, **options):
    torch.save({"v": torch.from_numpy(VALUE)}, path, **options)


WRITERS = {
    "a.safetensors": lambda path: safetensors.numpy.save_file({"v": VALUE}, path),
    "model.safetensors.index.json": lambda path: write_shards(path.parent, {"v": VALUE}),
    "zip.pt": save_torch,
    "legacy.pt": lambda path: save_torch(path, _use_new_zipfile_serialization=False),
    "a.index": lambda path: write_small_bundle(path.with_suffix("")),
    "a.gguf": lambda path: write_gguf(path, {"v": VALUE}),
    "a.npz": lambda path: np.savez(path, v=VALUE),
    "a.h5": write_hdf5,
    "a.keras": write_keras,
}


def describe(path):
    with waypost.open(path) as tensors:
        return {
            name: (entry.dtype, list(entry.shape), hashlib.sha256(entry.tobytes()).hexdigest())
            for name, entry in tensors.items()
        }


def check_refusal(path, words):
    with pytest.raises(waypost.Error) as refusal:
        describe(path)
    # Some files are named after what is wrong with them.
    cause = str(refusal.value) if "." in words else str(refusal.value).replace(str(path), "")
    assert re.search(re.escape(words), cause, re.IGNORECASE)


def check(path, case):
    verify = subprocess.run(["waypost", "verify", path], capture_output=True, text=True)
    if "error" in case:
        check_refusal(path, case["error"])
        assert verify.returncode in (1, 3)
        assert case["error"].lower() in (verify.stdout + verify.stderr).lower()
        return
    expected = case["tensors"].items()
    assert describe(path) == {
        name: (facts["dtype"], facts["shape"], facts["sha256"]) for name, facts in expected
    }
    if path.suffix in (".h5", ".keras"):
        assert verify.returncode == 3
        assert "h5py" in verify.stderr
    else:
        assert verify.returncode == 0, verify.stderr


@pytest.mark.parametrize("name", [*WRITERS, *CASES])
def test_file_gives_its_values_or_its_refusal(tmp_path, name):
    if name in CASES:
        check(FOLDER / name, CASES[name])
        return
    path = tmp_path / name
    WRITERS[name](path)
    facts = {"dtype": "float32", "shape": [], "sha256": hashlib.sha256(VALUE.tobytes()).hexdigest()}
    check(path, {"tensors": {"v": facts}})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    check(path, {"error": "truncated"})
