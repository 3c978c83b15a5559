from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save


def seeds(scratch: Path) -> Iterator[bytes]:
    typed = {name: np.ones((2, 3), name) for name in ("bool", "int16", "float32", "complex64")}
    odd = {"scalar": np.array(1.5), "empty": np.zeros((0, 4)), 'é/"\\': np.arange(3, dtype="u1")}
    for data in (save(typed, {"format": "pt"}), save(odd), save({})):
        end = 8 + int.from_bytes(data[:8], "little")
        yield data[8:end] + b"\0" + data[end:]
    yield b'{"packed":{"dtype":"F4","shape":[2,2],"data_offsets":[0,2]}}\0ab'
