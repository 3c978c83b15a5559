"""A hash of a tensor's bytes that its own device works out, with torch's integer operations.

The bytes are cut into rows of 32-bit words. Each word is multiplied by a random 64-bit key for its
place in the row, and a row's products are summed modulo 2**64. Two rows that differ have the same
sum with a chance of at most 2**-33, whatever the difference. There are two sets of keys, which
makes that 2**-66. Only the sums go to the host, where they are hashed in their order.
"""

import hashlib
import os
from functools import cache

import torch

_ROW_WORDS = 1 << 16
_ROWS_AT_ONCE = 64  # their products take 64 MiB


@cache
def _keys(device: torch.device) -> torch.Tensor:
    """From no generator that training uses. A fingerprint never leaves the process."""
    drawn = torch.frombuffer(bytearray(os.urandom(2 * _ROW_WORDS * 8)), dtype=torch.int64)
    return drawn.view(2, _ROW_WORDS).to(device)


def _words(dense: torch.Tensor) -> torch.Tensor:
    data = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
    is_aligned = data.numel() % 4 == 0 and data.storage_offset() % 4 == 0
    return data.view(torch.int32) if is_aligned else data


def fingerprint(tensor: torch.Tensor) -> bytes | None:
    """None for a tensor with gaps in its memory, and if the device has no room to work in."""
    dense = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if not dense.is_contiguous():
        return None
    words = _words(dense)
    digest = hashlib.blake2b(repr((tensor.stride(), words.dtype)).encode(), digest_size=16)
    whole = words.numel() - words.numel() % _ROW_WORDS
    blocks = [
        *words[:whole].view(-1, 1, _ROW_WORDS).split(_ROWS_AT_ONCE),
        words[None, None, whole:],
    ]
    try:
        keys = _keys(tensor.device)
        sums = torch.cat([(rows * keys[:, : rows.shape[2]]).sum(2) for rows in blocks])
    except torch.cuda.OutOfMemoryError:
        return None
    digest.update(sums.cpu().numpy().tobytes())
    return digest.digest()
