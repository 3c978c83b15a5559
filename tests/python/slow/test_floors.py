"""Runs tests of the other files again, with the oldest supported torch, NumPy and trainers.

frameworks/ does the same for JAX, TensorFlow, Keras and MXNet.
"""

import subprocess

import pytest

from conftest import ROOT
from environments import python_of


def cases(test, *names):
    return [f"{test}[{name}]" for name in names]


TESTS = {
    "torch": [
        "test_loader_training.py::test_training_resumes_from_every_step_and_epoch_end",
        "test_script_edits.py",
        "test_sharing.py",
        "test_attributes.py",
    ],
    "lightning": cases(
        "slow/test_lightning.py::test_a_killed_fit_resumes_exactly",
        "five kills",
        "plain loader",
        "validation in mid-epoch",
        "reloaded at times",
        "attributes",
        "fine-tuning",
        "tuner",
        "plain loader on two ranks",
    ),
    "transformers": cases(
        "slow/test_transformers.py::test_a_killed_trainer_resumes_exactly",
        "mid-epoch",
        "last batch",
        "accumulation",
        "evaluation by steps",
        "unknown length",
        "three ranks with regrouped buckets",
    ),
}


@pytest.mark.parametrize("library", TESTS)
def test_the_oldest_release_resumes_exactly(library, tmp_path):
    pytest_there = [python_of("oldest-torch"), "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command = [*pytest_there, f"--basetemp={tmp_path}", *TESTS[library]]
    result = subprocess.run(command, cwd=ROOT / "tests/python", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
