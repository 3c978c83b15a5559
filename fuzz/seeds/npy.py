"""Arrays from numpy.save and numpy.savez."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np


def seeds(scratch: Path) -> Iterator[bytes]:
    values = np.arange(12).reshape(2, 3, 2)
    codes = ["?", "<f4", ">i2", ">c8", ">U2", "M8[ns]", "O", "i1,f2"]
    arrays = [values.astype(code, order) for code in codes for order in "CF"]
    for number, array in enumerate([*arrays, np.array(1.5), np.zeros((0, 2))]):
        file = io.BytesIO()
        np.lib.format.write_array(file, array, (1 + number % 3, 0))
        yield file.getvalue()
    for save in (np.savez, np.savez_compressed):
        save(scratch / "seed.npz", arrays[3], named=arrays[4])
        yield (scratch / "seed.npz").read_bytes()
