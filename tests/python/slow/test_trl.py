"""TRL jobs that are killed and resumed."""

from pathlib import Path

import pytest
from trainer_server import serving

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[3] / "examples" / "train_trl.py"

JOBS = {
    "sft with lora on a packed stream": {"kind": "sft", "lora": True, "stream": True}
    | {"packing": True, "max_length": 8, "packing_strategy": "wrapped"},
    "dpo with lora": {"kind": "dpo", "lora": True},
    "dpo with a moving reference": {"kind": "dpo", "sync_ref_model": True}
    | {"ref_model_sync_steps": 2},
    "grpo with lora and reused rollouts": {"kind": "grpo", "lora": True, "num_iterations": 2}
    | {"steps_per_generation": 2, "beta": 0.1},
    "grpo on a stream": {"kind": "grpo", "stream": True, "num_iterations": 2},
    "grpo on two ranks": {"kind": "grpo", "num_iterations": 2, "ddp_backend": "gloo"}
    | {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2},
}


@pytest.fixture(scope="module")
def jobs():
    with serving("trl_jobs") as jobs:
        yield jobs


@pytest.mark.parametrize("options", JOBS.values(), ids=JOBS)
def test_a_killed_trl_trainer_resumes_exactly(jobs, tmp_path, options):
    straight = jobs.straight(tmp_path, **options)
    killed = [jobs.killed(tmp_path, step, **options).work[:-1] for step in (3, 7)]
    ended = jobs.run(tmp_path, **options)
    assert killed[0] + killed[1] + ended.work == straight.work
    assert ended.of("log") == straight.of("log") and ended.warnings == []


def test_the_example_killed_twice_equals_the_unbroken_run(jobs, tmp_path):
    example = [str(EXAMPLE), "tuned", "--steps", "5", "--save-steps", "2"]
    straight = jobs.straight(tmp_path, example=example)
    assert jobs.resumed_after_kills(tmp_path, [2, 4], example=example) == straight.work
    assert "The script has changed" not in (tmp_path / "job/output").read_text()
    adapters = [tmp_path / run / "tuned/adapter_model.safetensors" for run in ("straight", "job")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()
