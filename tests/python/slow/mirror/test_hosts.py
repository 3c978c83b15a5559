"""torchrun over two hosts that share no disk, with MinIO between them."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

from .conftest import BUILD
from .servers import install_minio

TESTS = Path(__file__).resolve().parents[2]
# The step that each run must resume from. The save of step 4 is under way at the fault.
FAULTS = {
    "kill_in_a_save": 2,
    "kill_in_an_upload": 4,
    "wipe_the_first_host": 2,
    "cut_the_network": 2,
}


def test_a_job_on_two_hosts_ends_bit_identical_after_each_fault(tmp_path):
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    hosts = [sys.executable, "-m", "mirror.hosts", install_minio(BUILD / "minio"), tmp_path]
    paths = [str(TESTS), str(TESTS / "slow"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
    }
    subprocess.run([*apart, *hosts, *FAULTS], env=environment, check=True, timeout=900)

    def result(run, rank):
        return pickle.loads((tmp_path / f"{run}.{rank}.pickle").read_bytes())

    mirrored = json.loads((tmp_path / "mirrored.json").read_text())
    for fault, step in FAULTS.items():
        for rank in range(2):
            assert result(fault, rank)["start"] == step, fault
            assert result(fault, rank)["final"] == result("none", rank)["final"], fault
        assert any(name.startswith(fault) and "-step-7/" in name for name in mirrored), fault
