"""Profile files, a credential_process's output and URLs."""

import json
from collections.abc import Iterator
from pathlib import Path


def seeds(scratch: Path) -> Iterator[bytes]:
    yield (
        b"# mine\n[default]\nregion = eu-west-1\ns3 =\n  addressing_style = path\n"
        b'[profile "a b"]\r\ncredential_process = run it\r\n[services s]\n'
    )
    keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": "c"}
    yield json.dumps({"Version": 1, **keys, "Expiration": "2030-01-02T03:04:05.6+01:00"}).encode()
    yield b"s3://runs/a b/c/"
    yield b"https://store.test:443/s3/"
