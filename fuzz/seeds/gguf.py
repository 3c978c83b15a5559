from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from foreign_files import write_gguf


def describe(writer: gguf.GGUFWriter) -> None:
    writer.add_custom_alignment(16)
    writer.add_uint64("large", 2**63)
    writer.add_float32("rate", 0.5)
    writer.add_bool("flag", True)
    writer.add_array("tokens", ["a", "é"])
    writer.add_array("nested", [[1, -2], [3]])
    writer.add_tensor("blocks", np.ones((1, 18), "u1"), raw_dtype=gguf.GGMLQuantizationType.Q4_0)


def seeds(scratch: Path) -> Iterator[bytes]:
    tensors = {"a": np.ones((2, 3), "f4"), "metadata": np.arange(3, dtype="i2")}
    for order in gguf.GGUFEndian:
        yield write_gguf(scratch / "model.gguf", tensors, describe, endianess=order).read_bytes()
    yield write_gguf(scratch / "model.gguf", {}).read_bytes()
