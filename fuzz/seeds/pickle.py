"""Python, NumPy and torch values in every protocol, and the .states files of the tests."""

import argparse
import collections
import pickle
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import torch

DATA = Path(__file__).parents[2] / "tests" / "data" / "mxnet"


def seeds(scratch: Path) -> Iterator[bytes]:
    loop = argparse.Namespace(args=1)
    loop.parts = [loop]
    cube = np.arange(12, dtype=">i2").reshape(2, 3, 2)
    values = [
        [None, True, -1, 300, -(2**70), 0.5, "é\n", b"\xff", "x" * 600, bytearray(2), 1j],
        {(1, 2): {3}, frozenset([4]): collections.Counter("a"), Path("/a"): loop},
        [collections.defaultdict(list, a=[]), collections.deque([1]), {object(): 1}],
        [cube.T, cube.transpose(1, 2, 0), np.arange(200.0), cube.astype(ml_dtypes.bfloat16)],
        [np.float32(1), np.str_("é"), np.array([None])],
        torch.nn.Linear(2, 1).state_dict(),
    ]
    for value in values:
        for protocol in range(6):
            yield pickle.dumps(value, protocol)
    yield b"(S'a\\n\\x41\\101'\nU\x01\xff(K\x01iold\nClass\n(cold\nClass\no\x82\x01Pid\n2l."
    for path in sorted(DATA.glob("*.states")):
        yield path.read_bytes()
