"""Writes other tools' files with those tools, for the tests and for the fuzzers' seeds."""

import json
import struct
from pathlib import Path

import numpy as np

import waypost


def write_shards(folder, tensors):
    """One safetensors file for each tensor, and their index. Returns the index's path."""
    from safetensors.numpy import save_file

    weight_map = {}
    for number, (name, value) in enumerate(tensors.items(), 1):
        weight_map[name] = f"model-{number:05}-of-{len(tensors):05}.safetensors"
        save_file({name: value}, folder / weight_map[name])
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def write_gguf(path, tensors, annotate=None, **options):
    import gguf

    writer = gguf.GGUFWriter(path, "test", **options)
    if annotate:
        annotate(writer)
    for name, value in tensors.items():
        writer.add_tensor(name, np.array(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_slices(prefix, slices):
    """Saves (name, slice, value) with TensorFlow's own op. The slice "" is a whole variable."""
    import tensorflow as tf

    names, places, values = zip(*slices, strict=True)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(names),
        shape_and_slices=list(places),
        tensors=[tf.convert_to_tensor(value) for value in values],
    )
    return prefix


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def first_block(index):
    """The data block of a small TensorFlow index: all that precedes its metaindex block."""
    offset = 0
    for place, byte in enumerate(index[-48:]):
        offset |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return index[: offset - 5]


def snappy_literal(data):
    """Valid Snappy that compresses nothing. TensorFlow no longer writes compressed blocks."""
    return varint(len(data)) + struct.pack("<BI", 63 << 2, len(data) - 1) + data


def write_header(path, header, data=b""):
    """A safetensors file with any header, for what the real writer would not write."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def gguf_string(text):
    return struct.pack("<Q", len(text)) + text


def gguf_start(tensor_count, metadata_count):
    return b"GGUF" + struct.pack("<IQQ", 3, tensor_count, metadata_count)


def gguf_tensor(name, dimensions, kind, offset):
    layout = f"<I{len(dimensions)}QIQ"
    return gguf_string(name) + struct.pack(layout, len(dimensions), *dimensions, kind, offset)


def crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


CRC_TABLE = [crc_of_byte(byte) for byte in range(256)]


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ CRC_TABLE[crc & 255 ^ byte]
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def message(*fields):
    """Protobuf from (number, value) pairs, where a value is an integer or bytes."""
    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
        for number, value in fields
    )


def bundle_entry(dtype, shape, data, *fields):
    dimensions = message(*[(2, message((1, size))) for size in shape])
    return (
        message((1, dtype), (2, dimensions), (5, len(data)), *fields) + b"\x35" + masked_crc(data)
    )


def table_block(entries):
    """From (key, value) or (key, value, bytes shared with the key before)."""
    parts = [
        varint(sum(shared)) + varint(len(key)) + varint(len(value)) + key + value
        for key, value, *shared in entries
    ]
    return b"".join(parts) + struct.pack("<II", 0, 1)


def write_bundle(prefix, block, data=b"", compression=0):
    """A TensorFlow checkpoint around any data block, for what TensorFlow would not write."""
    index = bytearray()

    def add(contents, kind=0):
        handle = varint(len(index)) + varint(len(contents))
        index.extend(contents + bytes([kind]) + masked_crc(contents + bytes([kind])))
        return handle

    handle = add(block, compression)
    footer = add(table_block([])) + add(table_block([(b"\xff", handle)]))
    index.extend(footer.ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57))
    Path(f"{prefix}.index").write_bytes(index)
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)
    return prefix


def write_small_bundle(prefix, value=1.0):
    """A valid checkpoint with one scalar, "v", for tests that need not pay for TensorFlow."""
    data = struct.pack("<f", value)
    entries = [(b"", message((1, 1))), (b"v", bundle_entry(1, [], data))]
    return write_bundle(prefix, table_block(entries), data)


def read_all(path):
    """Each tensor's dtype, shape and bytes, as Waypost reads them."""
    with waypost.open(path) as tensors:
        return {name: (it.dtype, tuple(it.shape), it.tobytes()) for name, it in tensors.items()}


def describe(arrays):
    """The same for arrays in memory."""
    arrays = {name: np.asarray(value) for name, value in arrays.items()}
    return {name: (it.dtype.name, it.shape, it.tobytes()) for name, it in arrays.items()}
