"""Runs each test of the *_cases modules in a process of its own, under each backend it suits."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from exactness import run_script

HERE = Path(__file__).parent
MODULES = {
    "jax": ["jax_cases", "flax_cases", "keras_cases"],
    "tensorflow": ["tensorflow_cases", "keras_cases"],
    "torch": ["keras_cases"],
}
CASES = [
    pytest.param(backend, module, case, id=f"{backend}-{module}-{case}")
    for backend, modules in MODULES.items()
    for module in modules
    for case in re.findall(r"^def (test_\w+)", (HERE / f"{module}.py").read_text(), re.MULTILINE)
]


def start_server(backend):
    environment = os.environ | {
        "KERAS_BACKEND": backend,
        "XLA_FLAGS": "--xla_force_host_platform_device_count=4",
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    command = [sys.executable, "-m", "slow.frameworks.forks", *MODULES[backend]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


@pytest.fixture(scope="module")
def server_for():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda backend: stack.enter_context(start_server(backend)))


@pytest.mark.parametrize(("backend", "module", "case"), CASES)
def test_case(server_for, backend, module, case, tmp_path):
    server = server_for(backend)
    print(json.dumps([module, case, str(tmp_path)]), file=server.stdin, flush=True)
    if failure := json.loads(server.stdout.readline() or '"The server ended."'):
        pytest.fail(failure, pytrace=False)


def test_without_the_framework_its_arrays_load_as_numpy(tmp_path):
    saving = """
        import jax
        waypost.save(sys.argv[1], {"w": jax.numpy.arange(3.0), "key": jax.random.key(7)})
    """
    loading = """
        assert not {"jax", "flax", "keras", "tensorflow"} & set(sys.modules)
        sys.modules["jax"] = None
        print({name: repr(array) for name, array in waypost.load(sys.argv[1]).items()})
    """
    assert run_script(saving, tmp_path / "a").returncode == 0
    expected = {"w": "array([0., 1., 2.], dtype=float32)", "key": "array([0, 7], dtype=uint32)"}
    assert run_script(loading, tmp_path / "a").stdout == f"{expected}\n"
