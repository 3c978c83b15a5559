"""Comparing states bit for bit, and training the same job with and without a break."""

import dataclasses
import random
import struct
import subprocess
import sys
import textwrap
from collections import deque
from collections.abc import Mapping

import numpy as np

import waypost


def bits(value):
    """A form that is equal only for the same types, layouts and bits."""
    kind = type(value).__name__
    if hasattr(value, "state_dict"):
        return bits(value.state_dict())
    if hasattr(value, "is_sparse"):
        import torch

        dense = value.detach().to_dense().resolve_conj().cpu().contiguous()
        data = dense.reshape(-1).view(torch.uint8).numpy().tobytes()
        return "tensor", value.dtype, tuple(value.shape), data
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, float):
        return kind, struct.pack("d", value)
    if isinstance(value, complex):
        return kind, bits(value.real), bits(value.imag)
    if isinstance(value, Mapping):
        return kind, sorted(((bits(k), bits(v)) for k, v in value.items()), key=repr)
    if isinstance(value, set | frozenset):
        return kind, sorted(map(bits, value), key=repr)
    if isinstance(value, list | tuple | deque):
        return kind, [bits(item) for item in value]
    if dataclasses.is_dataclass(value):
        return kind, bits(vars(value))
    return kind, value


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def train(make, step, until, folder=None, seed=0, **options):
    """With no folder, Waypost takes no part."""
    seed_everything(seed)
    state = make()
    if folder is None:
        for number in range(until):
            step(state, number)
        return state
    with waypost.Run(folder, state, **options) as run:
        while run.step < until:
            step(state, run.step)
            run.advance()
        run.save()
    return state


def assert_resumes_exactly(folder, make, step, *, stop=3, until=7, remake=None, **options):
    """The second process starts from other weights and other generator states."""
    expected = bits(train(make, step, until))
    train(make, step, stop, folder, **options)
    resumed = train(remake or make, step, until, folder, seed=99, **options)
    assert bits(resumed) == expected
    return resumed


def flip_bit(path, offset=-1):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def steps(folder):
    return [checkpoint.step for checkpoint in waypost.checkpoints(folder)]


def start_script(code, *arguments, **options):
    header = "import os, signal, sys\nimport numpy as np\nimport waypost\n"
    command = [sys.executable, "-c", header + textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


def run_script(code, *arguments, **options):
    with start_script(code, *arguments, **options) as process:
        out, err = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)
