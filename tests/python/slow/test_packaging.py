"""The wheel and the git URL each install into a clean environment and work there."""

import os
import re
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[3]

GLIBC = {"libc", "libm", "libdl", "librt", "libpthread", "ld-linux-x86-64"}
BUNDLED = {"curl", "expat", "jansson", "openssl", "pcre2", "snappy", "xxhash", "zlib"}

JOB = """
import os, random, signal, sys
import numpy as np
import waypost

folder, fatal_step = sys.argv[1], int(sys.argv[2])
random.seed(0)
np.random.seed(0)
state = {"weights": np.zeros(16), "momentum": np.zeros(16)}
with waypost.Run(folder, state, every_steps=10) as run:
    print(run.step, flush=True)
    while run.step < 50:
        x = np.random.randn(8, 16)
        error = x @ state["weights"] - x.sum(axis=1)
        state["momentum"] = 0.9 * state["momentum"] + x.T @ error
        state["weights"] -= 0.001 * state["momentum"]
        run.advance(loss=float(error @ error))
        if run.step == fatal_step:
            run.wait()
            os.kill(os.getpid(), signal.SIGKILL)
print(state["weights"].tobytes().hex())
"""


def run(*command, status=0, cwd=None):
    """Runs a command that can see neither the checkout's package nor its build."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    folders = env["PATH"].split(os.pathsep)
    env["PATH"] = os.pathsep.join(f for f in folders if not Path(f).is_relative_to(ROOT))
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def install(requirement, folder):
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/python", "-m", "pip", "install", requirement, cwd=folder)


def assert_resumes_exactly(folder):
    def train(name, fatal_step):
        status = -signal.SIGKILL if fatal_step else 0
        command = ["env/bin/python", "-c", JOB, name, str(fatal_step)]
        return run(*command, status=status, cwd=folder).split()

    _, weights = train("straight", 0)
    assert train("killed", 14) == ["0"]
    assert train("killed", 37) == ["10"]
    assert train("killed", 0) == ["30", weights]

    run("env/bin/waypost", "verify", "killed", cwd=folder)
    run("env/bin/waypost", "diff", "straight", "killed", cwd=folder)
    run(
        "env/bin/waypost",
        "diff",
        "straight",
        next(folder.glob("killed/*-step-10")),
        status=1,
        cwd=folder,
    )


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "scripts" / "wheel.sh", folder)
    return folder


def test_the_wheel_needs_only_glibc_2_28_and_resumes_a_job(dist, tmp_path):
    (wheel,) = dist.glob("waypost-*-cp311-abi3-manylinux_2_28_x86_64.whl")
    install(wheel, tmp_path)
    assert_resumes_exactly(tmp_path)

    (extension,) = tmp_path.rglob("_native.abi3.so")
    command = tmp_path / "env/bin/waypost"
    for binary in (extension, command):
        headers = run("objdump", "--private-headers", binary)
        assert set(re.findall(r"NEEDED +(\S+)\.so", headers)) <= GLIBC
        assert "PATH" not in headers
    toolchain = Path(run(ROOT / "scripts" / "toolchain.sh", "x86_64").strip())
    (old,) = toolchain.glob("compiler/*/sysroot/lib64")
    loader = [old / "ld-linux-x86-64.so.2", "--library-path", old]
    assert "version 2.28" in run(*loader, old / "libc.so.6")
    run(*loader, command, "verify", tmp_path / "killed")


def test_the_packages_hold_the_licences_and_no_build_output(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        assert {"LICENSE", "py.typed"} <= {Path(name).name for name in wheel.namelist()}
        texts = {
            Path(name).stem: wheel.read(name) for name in wheel.namelist() if "bundled" in name
        }
    assert {name for name, text in texts.items() if b"warrant" in text.lower()} >= BUNDLED
    with tarfile.open(next(dist.glob("*.tar.gz"))) as source:
        names = [name.partition("/")[2] for name in source.getnames()]
    assert "LICENSE" in names
    assert [name for name in names if re.match(r"build|\.venv|.*\.so$", name)] == []


def test_the_git_url_installs_and_resumes_a_job(tmp_path):
    install(f"git+{ROOT.as_uri()}", tmp_path)
    assert_resumes_exactly(tmp_path)
