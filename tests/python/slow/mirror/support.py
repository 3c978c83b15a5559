"""Small runs, the command, and a bucket as boto3 sees it."""

import json
import secrets
import subprocess
from pathlib import Path

import numpy as np

import waypost

MIB = 1 << 20
THREE_PARTS = 33 * MIB
# A shell starts background jobs with SIGINT ignored, and children inherit that.
INTERRUPTIBLE = ["env", "--default-signal=INT"]


class Bucket:
    """A mirror's prefix as boto3 sees it, straight at the server."""

    def __init__(self, s3, prefix):
        self.s3 = s3
        self.name = "test-" + secrets.token_hex(6)
        self.prefix = prefix
        self.url = f"s3://{self.name}/{prefix}".rstrip("/")
        s3.create_bucket(Bucket=self.name)
        self._of_other_buckets = self._all_uploads()  # which MinIO lists too

    def names(self):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        keys = [item["Key"] for page in pages for item in page.get("Contents", [])]
        names = [key.removeprefix(self.prefix) for key in keys if key.startswith(self.prefix)]
        return [name for name in names if not name.startswith(".waypost.journal-")]

    def steps(self):
        whole = [key.split("/")[0] for key in self.names() if key.endswith("/manifest.json")]
        return [int(folder.rpartition("-")[2]) for folder in whole]

    def read(self, key):
        return self.s3.get_object(Bucket=self.name, Key=self.prefix + key)["Body"].read()

    def write(self, key, content):
        self.s3.put_object(Bucket=self.name, Key=self.prefix + key, Body=content)

    def delete(self, key):
        self.s3.delete_object(Bucket=self.name, Key=self.prefix + key)

    def flip_last_bit(self, key):
        self.write(key, flipped(self.read(key)))

    def contents(self):
        return {key: self.read(key) for key in self.names()}

    def _all_uploads(self):
        found = self.s3.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return {upload["UploadId"]: upload["Key"] for upload in found}

    def uploads(self):
        return [
            key for id_, key in self._all_uploads().items() if id_ not in self._of_other_buckets
        ]


def flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def contents(run):
    paths = Path(run).glob("*-step-*/*")
    return {f"{path.parent.name}/{path.name}": path.read_bytes() for path in paths}


def new_state(frozen_bytes=0):
    state = {"weights": np.zeros(300)}
    if frozen_bytes:
        state["frozen"] = np.frombuffer(
            np.random.default_rng(0).bytes(frozen_bytes), np.uint8
        ).copy()
    return state


def step(run, state, **metrics):
    state["weights"] += np.random.default_rng(run.step).random(300)
    run.advance(**metrics)
    run.wait()


def train(folder, until, frozen_bytes=0, **options):
    state = new_state(frozen_bytes)
    with waypost.Run(folder, state, every_steps=1, **options) as run:
        while run.step < until:
            step(run, state)
    return state


def command(*words, status=0):
    result = subprocess.run(["waypost", *map(str, words)], capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def report(*words, status=0):
    result = subprocess.run(["waypost", *words, "--json"], capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout)


def steps(run):
    return [checkpoint.step for checkpoint in waypost.checkpoints(run)]
