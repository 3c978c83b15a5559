"""Each limit that docs/formats.md states, tried on a command with little memory and CPU time."""

import json
import resource
import struct
import subprocess

import pytest

from foreign_files import (
    bundle_entry,
    gguf_start,
    gguf_string,
    gguf_tensor,
    masked_crc,
    message,
    table_block,
    varint,
    write_bundle,
    write_header,
)

MIB = 2**20
HEADER = (b"", message((1, 1)))
EMPTY = message((1, 1), (2, message((2, b""))))


def run_capped(*arguments, memory_mib):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (memory_mib * MIB,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = ["waypost", *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", preexec_fn=cap)


def sparse(path, start, size, end=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
        file.seek(size)
        file.write(end)
    return path


def index(path, weight_map):
    path.write_text(json.dumps({"weight_map": weight_map}))
    return path


def shared_keys(path, count, length, value):
    """Keys that cost a few bytes each, however long they are."""
    entries = [HEADER, (b"\0" * length, value)]
    entries += [(number.to_bytes(3), value, length) for number in range(count)]
    return write_bundle(path, table_block(entries))


def crowded(path):
    path.mkdir()
    for number in range(10_001):
        (path / str(number)).touch()
    return path


def tensor(shape):
    return {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}


ARRAY = gguf_start(0, 1) + gguf_string(b"key") + struct.pack("<I", 9)
TABLE_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
PAST_A_LIMIT = {
    "safetensors limit of 100 MB": lambda p: sparse(p, struct.pack("<Q", 10**8 + 1) + b"{", 2**30),
    "limit of 100 MB for such": lambda p: sparse(p, b'{"weight_map":'.ljust(4096), 10**8 + 1),
    "limit of 4000000 JSON values": lambda p: write_header(p, b'{"a":[' + b"{}," * 2_000_001),
    "limit of 200 levels": lambda p: write_header(p, b'{"a":' + b"[" * 10**6),
    "a is over the limit of 64": lambda p: write_header(p, {"a": tensor([1] * 65)}, b"x"),
    "limit of 65535 bytes": lambda p: write_header(p, {"a" * 65536: tensor([1])}, b"x"),
    "limit of 99999 shards": lambda p: index(p, {str(n): str(n) for n in range(100_000)}),
    "limit of 1000000 tensors": lambda p: sparse(p, gguf_start(10**6 + 1, 0), 2**30),
    "limit of 4000000 metadata": lambda p: sparse(p, ARRAY + struct.pack("<IQ", 0, 2**29), 2**30),
    "header over the limit of 256 MiB": lambda p: sparse(
        p, gguf_start(0, 1) + struct.pack("<Q", 2**29), 2**30
    ),
    "limit of 16 levels": lambda p: sparse(p, ARRAY + struct.pack("<IQ", 9, 1) * 10**5, 2 * MIB),
    "tensor is over the limit of 64": lambda p: sparse(
        p, gguf_start(1, 0) + gguf_tensor(b"a", [1] * 65, 0, 0), MIB
    ),
    "over the limit of 268 MB": lambda p: sparse(p.with_suffix(".index"), b"", 2**28, TABLE_MAGIC),
    "expands past the limit of 256 MiB": lambda p: write_bundle(p, varint(2**31), compression=1),
    "over the limit of 99999": lambda p: write_bundle(p, table_block([(b"", message((1, 10**5)))])),
    "v is over the limit of 64": lambda p: write_bundle(
        p, table_block([HEADER, (b"v", bundle_entry(4, [1] * 65, b"x"))]), b"x"
    ),
    "limit of 10000 entries": crowded,
}


@pytest.mark.parametrize("words", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_costs_little(tmp_path, words):
    done = run_capped("show", PAST_A_LIMIT[words](tmp_path / "model"), memory_mib=64)
    assert words in done.stderr
    assert done.returncode in (1, 3)


def many_variables(path):
    names = [(b"%06d" % number, EMPTY) for number in range(1, 10**6)]
    return write_bundle(path, table_block([HEADER, *names, (b"a", EMPTY), (b"b", EMPTY)]))


COUNTED_AS_READ = {
    "limit of 256 MiB for an index": lambda p: shared_keys(p, 10**4, 60_000, b""),
    "limit of 1000000 slices": lambda p: shared_keys(p, 10**6, 1, b""),
    "limit of 1000000 tensors": many_variables,
}


@pytest.mark.slow
@pytest.mark.parametrize("words", COUNTED_AS_READ)
def test_limits_that_show_only_on_the_way_bound_the_memory(tmp_path, words):
    done = run_capped("show", COUNTED_AS_READ[words](tmp_path / "model"), memory_mib=1024)
    assert words in done.stderr
    assert done.returncode == 3


def test_a_tensor_larger_than_memory_is_streamed(tmp_path):
    size = 512 * MIB
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    start = struct.pack("<Q", len(header)) + header
    assert (
        run_capped(
            "verify", sparse(tmp_path / "a", start, len(start) + size), memory_mib=96
        ).returncode
        == 0
    )

    entry = message((1, 4), (2, message((2, message((1, size))))), (5, size))
    write_bundle(tmp_path / "b", table_block([HEADER, (b"v", entry + b"\x35" + masked_crc(b""))]))
    sparse(tmp_path / "b.data-00000-of-00001", b"", size)
    done = run_capped("verify", tmp_path / "b", memory_mib=96)
    assert "fail their checksum" in done.stdout + done.stderr
