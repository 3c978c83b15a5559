"""Every kind of tensor, a module and an optimizer, from torch.save in both formats."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import torch


def values() -> Iterator[object]:
    base = torch.arange(24.0).view(2, 3, 4)
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    net.register_buffer("cache", base, persistent=False)
    yield base
    yield [base.permute(2, 0, 1), base[:, ::2, 1:], base[0, 0].expand(3, 4), base[:0]]
    yield torch.arange(6000, dtype=torch.int16).view(2, -1)[:, :2].t()
    yield [torch.ones(2, dtype=torch.complex64).conj(), torch._neg_view(torch.arange(2))]
    yield [torch.ones(2, dtype=torch.uint16), torch.empty(2, dtype=torch.bits16)]
    yield [torch.Size([2]), torch.device("cuda", 1), torch.qint8, torch.empty(1, device="meta")]
    yield [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()]
    yield [torch.nested.nested_tensor([base[0, 0]]), torch.nn.Buffer(base), base.storage()]
    yield torch.quantize_per_tensor(base, 0.5, 1, torch.qint8)
    yield net
    yield net.state_dict()
    yield torch.optim.Adagrad(net.parameters())


def seeds(scratch: Path) -> Iterator[bytes]:
    path = scratch / "a.pt"
    torch.serialization.set_crc32_options(False)
    with warnings.catch_warnings(action="ignore"):
        for number, value in enumerate(values()):
            for zipped, protocol in ((True, 2), (False, 1 + number % 5)):
                torch.save(
                    value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
                )
                yield path.read_bytes()
    torch.serialization.set_crc32_options(True)
