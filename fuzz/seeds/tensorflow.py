from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from foreign_files import first_block, save_slices, snappy_literal


def seeds(scratch: Path) -> Iterator[bytes]:
    values = {
        "plain": np.arange(6, dtype="f4").reshape(2, 3),
        "scalar": np.complex64(1j),
        "words": np.array([b"", b"one", b"two"]),
    }
    save_slices(scratch / "whole", [(name, "", value) for name, value in values.items()])
    block = np.ones((2, 2), "i2")
    slices = [("grid", f"4 4 {row},2:{column},2", block) for row in (0, 2) for column in (0, 2)]
    slices += [("words", f"2 1 {row},1:-", np.array([[b"text"]])) for row in (0, 1)]
    save_slices(scratch / "sliced", slices)
    tf.train.Checkpoint(data=iter(tf.data.Dataset.range(3))).write(str(scratch / "variant"))
    for name in ("whole", "sliced", "variant"):
        data = (scratch / f"{name}.data-00000-of-00001").read_bytes()
        entries = first_block((scratch / f"{name}.index").read_bytes())
        yield len(data).to_bytes(2, "little") + data + entries + b"\0"
        yield len(data).to_bytes(2, "little") + data + snappy_literal(entries) + b"\1"
