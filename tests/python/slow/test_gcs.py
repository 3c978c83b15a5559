"""A mirror through gcsfs, against an emulator of Google Cloud Storage on loopback."""

import json
import socket
import subprocess
import sys

import pytest
from gcp_storage_emulator.server import create_server

from contract import check_contract

JOB = """
import shutil
import numpy as np
import waypost

def train(mirror, steps):
    state = {"weights": np.zeros(3 << 20), "frozen": np.ones(1 << 18)}
    with waypost.Run("run", state, every_steps=1, keep_last=1, mirror=mirror) as run:
        print("from", run.step)
        while run.step < steps:
            state["weights"] += 1
            run.advance()
    shutil.rmtree("run")

train("gs://runs/my run", 2)
train("gs://runs/my run", 3)
print([each.step for each in waypost.checkpoints("gs://runs/my run")])
print(waypost.load("gs://runs/my run")["weights"][-1])
try:
    train("gs://mistyped/run", 1)
except waypost.StorageError as error:
    print("whether this run is new" in str(error))
"""


@pytest.fixture(autouse=True)
def emulator(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    # gcsfs must look neither for this machine's identity nor for Google's gRPC service.
    monkeypatch.setenv("FSSPEC_GS", json.dumps({"token": "anon", "project": "test"}))
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="runs")
    server.start()
    yield
    server.stop()


def test_gcs_keeps_the_contract_of_a_store():
    check_contract("gs://runs/contract")


def test_a_new_machine_resumes_from_gcs(tmp_path):
    job = subprocess.run([sys.executable, "-c", JOB], cwd=tmp_path, capture_output=True, text=True)
    assert job.stdout.splitlines() == ["from 0", "from 2", "[3]", "3.0", "True"], job.stderr
