"""Runs each test of the *_cases modules in a process of its own, under each backend it suits."""

import contextlib
import functools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from environments import python_of
from exactness import run_script

HERE = Path(__file__).parent
ALL = ""
KILLS = "survive|unshuffled"  # the rest of fit's tests do not depend on the backend
# For each Keras backend and environment, the modules and a pattern for their tests.
SERVERS = {
    ("jax", "newest"): dict(jax_cases=ALL, flax_cases=ALL, keras_cases=ALL, fit_cases=KILLS),
    ("tensorflow", "newest"): dict(
        tensorflow_cases=ALL, session_cases=ALL, keras_cases=ALL, fit_cases=KILLS
    ),
    ("torch", "newest"): dict(keras_cases=ALL, fit_cases=ALL),
    ("jax", "oldest-jax"): dict(jax_cases=ALL),  # Keras 3.6 does not run on JAX 0.10
    ("tensorflow", "oldest-jax"): dict(
        tensorflow_cases=ALL, session_cases=ALL, fit_cases="arrays_and"
    ),
    ("torch", "oldest-torch"): dict(keras_cases=ALL, fit_cases=ALL, gluon_cases=ALL),
}
CASES = [
    pytest.param(server, module, case, id="-".join([*server, module, case]))
    for server, modules in SERVERS.items()
    for module, pattern in modules.items()
    for case in re.findall(r"^def (test_\w+)", (HERE / f"{module}.py").read_text(), re.MULTILINE)
    if re.search(pattern, case)
]


def start_server(backend, releases):
    environment = os.environ | {
        "KERAS_BACKEND": backend,
        "XLA_FLAGS": "--xla_force_host_platform_device_count=4",
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TF_CPP_MIN_LOG_LEVEL": "2",
    }
    command = [python_of(releases), "-m", "slow.frameworks.forks", *SERVERS[backend, releases]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


@pytest.fixture(scope="module")
def server_for():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda key: stack.enter_context(start_server(*key)))


@pytest.mark.parametrize(("key", "module", "case"), CASES)
def test_case(server_for, key, module, case, tmp_path):
    server = server_for(key)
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
