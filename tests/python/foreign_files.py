"""Writes other tools' files with those tools, for the tests and for the fuzzers' seeds."""

import json
import struct

import numpy as np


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


def write_gguf(path, tensors, describe=None, **options):
    import gguf

    writer = gguf.GGUFWriter(path, "test", **options)
    if describe:
        describe(writer)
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
