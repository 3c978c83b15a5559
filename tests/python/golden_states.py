"""What the golden checkpoints hold, built with no help from Waypost.

The checkpoints are never made again, so these values must not change.
"""

import collections
import dataclasses
import datetime
import enum
import math
import pathlib
import random
import types

import ml_dtypes
import numpy as np
import torch

NUMPY_DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64
    complex64 complex128 datetime64[s] U2""".split()  # noqa: SIM905
ML_DTYPES = """bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    float8_e4m3 float8_e3m4 float8_e4m3b11fnuz""".split()  # noqa: SIM905

Point = collections.namedtuple("Point", "x y")


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class Config:
    width: int


def patterned(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "bU":
        return np.arange(6).reshape(2, 3).astype(dtype)
    return np.frombuffer(bytearray(range(1, 6 * dtype.itemsize + 1)), dtype).reshape(2, 3)


def every_kind():
    tied = np.arange(3.0)
    dtypes = {name: patterned(name) for name in NUMPY_DTYPES}
    dtypes |= {name: patterned(getattr(ml_dtypes, name)) for name in ML_DTYPES}
    dtypes["complex32"] = torch.arange(4, dtype=torch.float16).view(torch.complex32)
    image = torch.arange(48.0).reshape(2, 4, 2, 3)
    return {
        "dtypes": dtypes,
        "shapes": [np.array(7), np.zeros((0, 3)), np.arange(3, dtype=">i4")],
        "channels_last": image.contiguous(memory_format=torch.channels_last),
        "sparse": torch.eye(3).to_sparse(),
        "tied": [tied, tied],
        "names": {0: np.full(1, 1), "0": np.full(1, 2), "a/b": np.full(1, 3)}
        | {"a": {"b": np.full(1, 4)}},
        "__metadata__": np.full(1, 5),
        "numbers": [None, True, -(2**63), -(2**70), 0.1, -0.0, 1.0, math.nan, -math.inf, 1 + 2j],
        "texts": ["", "é\n", "a\0b", "\udc80", b"\0\xff", bytearray(b"ab")],
        "containers": [(1, ()), {1, 2}, frozenset([3]), {(1, "a"): [], None: {}}, range(1, 9, 2)],
        "collections": [
            collections.OrderedDict(b=1, a=2),
            collections.defaultdict(list, a=[1]),
            collections.Counter("aab"),
            collections.deque([1, 2], 5),
        ],
        "records": [Point(1, 2), Phase.WARM, types.SimpleNamespace(a=1)],
        "config": Config(3),
        "library": [
            pathlib.Path("a/b"),
            datetime.datetime(2020, 1, 2, 3, 4, 5),
            datetime.timedelta(1, 2, 3),
        ],
        "numpy": [np.float32(0.1), np.dtype("int16")],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")],
    }


SAMPLES = torch.arange(30, dtype=torch.float64).reshape(10, 3)
BATCH_SIZE, EPOCHS, SAVED_STEP = 2, 3, 7


def training_state(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2, dtype=torch.float64)
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5),
        "python": random.Random(seed + 1),
        "numpy": np.random.Generator(np.random.PCG64(seed + 2)),
        "legacy": np.random.RandomState(seed + 3),
        "torch": torch.Generator().manual_seed(seed + 4),
    }


def training_step(state, batch):
    """Whole numbers and halves only, so that no processor rounds anything."""
    draws = [
        random.getrandbits(4),
        np.random.randint(16),
        torch.randint(16, ()),
        state["python"].getrandbits(4),
        state["numpy"].bit_generator.random_raw() % 16,
        state["legacy"].randint(16),
        torch.randint(16, (), generator=state["torch"]),
    ]
    state["optimizer"].zero_grad()
    (state["model"](batch).sum() * sum(map(int, draws))).backward()
    state["optimizer"].step()
    state["scheduler"].step()


WHOLE = torch.arange(15.0).reshape(5, 3)
