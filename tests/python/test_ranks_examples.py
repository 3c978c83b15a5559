"""The examples for several ranks: in C under Open MPI, and in Python."""

import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch.distributed as dist

import waypost
from rank_support import on_ranks

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WAYPOST_BUILD", ROOT / "build"))
MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --host localhost --mca pml ob1 "
    "--mca btl self,vader --mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo "
    "--mca mpi_yield_when_idle 1"
)


def contents(folder):
    with waypost.open(folder) as stored:
        return {name: stored[name].tobytes() for name in stored}


@pytest.fixture(scope="module")
def mpi_train(tmp_path_factory):
    program = tmp_path_factory.mktemp("mpi") / "mpi_train"
    source = ROOT / "examples" / "mpi_train.c"
    library = [f"-I{ROOT}/include", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lwaypost"]
    subprocess.run(["mpicc", "-Wall", "-Werror", source, *library, "-o", program], check=True)

    def run(size, folder, steps):
        command = [*MPIRUN.split(), "-n", str(size), program, folder, str(steps)]
        job = subprocess.run(command, capture_output=True, text=True)
        assert job.returncode == 0, job.stderr
        return job

    return run


def test_the_mpi_example_resumes_exactly_and_on_fewer_ranks(tmp_path, mpi_train):
    mpi_train(3, tmp_path / "straight", 700)
    mpi_train(3, tmp_path / "stopped", 123)
    assert "Resumed from step 123" in mpi_train(3, tmp_path / "stopped", 700).stderr
    assert contents(tmp_path / "stopped") == contents(tmp_path / "straight")

    fewer = mpi_train(2, tmp_path / "stopped", 701)
    assert "saved by 3 ranks and is restored by 2" in fewer.stderr
    assert float(fewer.stdout.split()[-1].rstrip(".")) == pytest.approx(7, abs=0.2)


def run_example(rank, folder, style, legs):
    # The ranks have their group already.
    dist.init_process_group = dist.destroy_process_group = lambda *_: None
    main = runpy.run_path(str(ROOT / "examples" / "distributed.py"))["main"]
    for epochs in legs:
        main(folder, style, epochs)


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_the_python_example_resumes_exactly(tmp_path, style):
    on_ranks(2, run_example, tmp_path / "straight", style, [2])
    on_ranks(2, run_example, tmp_path / "stopped", style, [1, 2])
    assert [checkpoint.step for checkpoint in waypost.checkpoints(tmp_path / "stopped")] == [20, 40]
    assert contents(tmp_path / "stopped") == contents(tmp_path / "straight")
