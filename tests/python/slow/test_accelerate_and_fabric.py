"""Hand-written loops on Accelerate and on Fabric."""

import pytest
from trainer_server import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jobs():
    with serving("loop_jobs") as jobs:
        yield jobs


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("example", ["accelerate", "fabric"])
def test_the_example_resumes_exactly_in_and_between_epochs(jobs, tmp_path, example, ranks):
    options = {"example": example, "ranks": ranks}
    straight = jobs.run(tmp_path / "straight", **options)
    assert jobs.resumed_after_kills(tmp_path, [4, 16], **options) == straight.work
