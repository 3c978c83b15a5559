"""A second reader of the checkpoint format, written from docs/format.md alone.

It shares no code with Waypost, and asserts every rule of the page that it passes.
"""

import json
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_*)
import numpy as np
import xxhash

PREFIX = b'{"waypost":"'
HEADER_DTYPES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


class Damage(Exception):
    pass


@dataclass
class Tagged:
    tag: str
    detail: object
    value: object


@dataclass
class Pairs:
    """A dict or a set, whose keys need not be hashable here."""

    kind: str
    items: list


@dataclass
class Tensor:
    name: str
    dtype: str
    shape: tuple
    data: bytes
    order: list | None


def check(data, digits, what):
    if xxhash.xxh3_128_hexdigest(data) != digits:
        raise Damage(what)


def read_envelope(path):
    raw = path.read_bytes()
    end = len(PREFIX) + 32
    if not raw.startswith(PREFIX):
        raise Damage(path.name)
    check(raw[end:], raw[len(PREFIX) : end].decode("latin-1"), path.name)
    assert raw[end:].startswith(b'","version":1,\n')
    return json.loads(raw), raw.removesuffix(b"\n").split(b"\n")


def committed(run):
    """The checkpoints of a run, oldest first."""
    names = (re.fullmatch(r"(\d{6,})-step-\d+", path.name) for path in Path(run).iterdir())
    found = sorted((int(name[1]), Path(run) / name[0]) for name in names if name)
    return [path for _, path in found if (path / "manifest.json").exists()]


class Checkpoint:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.manifest, lines = read_envelope(self.folder / "manifest.json")
        self.summary, self.parts = self.manifest["summary"], self.manifest["parts"]
        assert json.loads(b"{" + lines[1].rstrip(b",") + b"}") == {"summary": self.summary}
        assert [json.loads(line.rstrip(b",")) for line in lines[4:-1]] == self.parts
        assert len(self.parts) == self.summary["world_size"]
        files = [file for part in self.parts for file in part["files"]]
        assert [file["name"] for file in files] == list(self.summary["files"])
        sizes = self.summary["files"]
        assert self.summary["new_bytes"] == sum(sizes[f["name"]] for f in files if not f["linked"])
        self.pieces = {}
        for rank, part in enumerate(self.parts):
            for file in part["files"]:
                for piece, data in self._read_file(file):
                    self.pieces.setdefault(piece["name"], []).append((rank, piece, data))
        notes = self.folder / "notes.json"
        self.notes = read_envelope(notes)[0] if notes.exists() else {}

    def _read_file(self, file):
        assert re.fullmatch(r"data-[\d-]+\.safetensors", file["name"])
        raw = (self.folder / file["name"]).read_bytes()
        if len(raw) != self.summary["files"][file["name"]]:
            raise Damage(file["name"])
        start = position = file["header_bytes"]
        check(raw[:start], file["header_hash"], file["name"])
        assert start % 4096 == 0 and struct.unpack("<Q", raw[:8]) == (start - 8,)
        header = json.loads(raw[8:start])
        header.pop("__metadata__", None)
        assert len(header) == len(file["tensors"])
        chunk = self.summary["chunk_bytes"]
        for piece in file["tensors"]:
            assert piece["offset"] == position
            data = raw[position : position + piece["bytes"]]
            for at, digits in zip(range(0, len(data), chunk), piece["hashes"], strict=True):
                check(data[at : at + chunk], digits, piece["name"])
            known = piece["dtype"] in HEADER_DTYPES
            assert header[piece["name"]] == {
                "dtype": HEADER_DTYPES.get(piece["dtype"], "U8"),
                "shape": piece["shape"] if known else [piece["bytes"]],
                "data_offsets": [position - start, position - start + len(data)],
            }
            assert not known or position % np.dtype(piece["dtype"]).alignment == 0
            position += len(data)
            yield piece, data
        assert position == len(raw)

    @property
    def metrics(self):
        both = self.summary["metrics"] | self.notes.get("metrics", {})
        return {name: self._decode(value, 0) for name, value in both.items()}

    @property
    def pinned(self):
        return self.notes.get("pinned", self.summary["pinned"])

    def tree(self, rank=0):
        root = [json.loads(json.dumps(self.manifest["tree"]))]
        for path, replacement in self.parts[rank]["own"]:
            *steps, last = [0, *path]
            holder = root
            for step in steps:
                holder = holder[step]
            holder[last] = replacement
        return self._decode(root[0], rank)

    def tensor(self, name, rank=0):
        visible = [
            (piece, data)
            for owner, piece, data in self.pieces[name]
            if owner == rank or piece.get("placement") != "own"
        ]
        first, data = visible[0]
        shape = first["shape"]
        if first.get("placement") == "sharded":
            shape = first["full_shape"]
            whole, covered = np.zeros(shape, first["dtype"]), np.zeros(shape, int)
            for piece, data in visible:
                spans = zip(piece["start"], piece["shape"], strict=True)
                box = tuple(slice(start, start + size) for start, size in spans)
                whole[box] = np.frombuffer(data, whole.dtype).reshape(piece["shape"])
                covered[box] += 1
            assert (covered == 1).all()
            data = whole.tobytes()
        else:
            assert len(visible) == 1
        if first["dtype"] in HEADER_DTYPES:
            assert len(data) == math.prod(shape) * np.dtype(first["dtype"]).itemsize
        return Tensor(name, first["dtype"], tuple(shape), data, first.get("order"))

    def _decode(self, node, rank):
        def decode(child):
            return self._decode(child, rank)

        match node:
            case list():
                return [decode(child) for child in node]
            case {"tag": tag, "value": value}:
                return Tagged(tag, decode(node.get("detail")), decode(value))
            case {"real": digits}:
                return struct.unpack(">d", bytes.fromhex(digits))[0]
            case {"int": digits}:
                return int(digits, 16)
            case {"bytes": digits}:
                return bytes.fromhex(digits)
            case {"text": digits}:
                return bytes.fromhex(digits).decode("utf-8", "surrogatepass")
            case {"tuple": children}:
                return tuple(decode(children))
            case {"set": children}:
                return Pairs("set", decode(children))
            case {"dict": pairs}:
                return Pairs("dict", [(decode(key), decode(value)) for key, value in pairs])
            case {"tensor": name}:
                return self.tensor(name, rank)
            case dict():
                raise AssertionError(f"the page does not describe {node}")
            case int():
                assert -(2**63) <= node < 2**63
        return node
