import subprocess

from .conftest import BUILD


def test_minio_keeps_the_contract_of_a_store(bucket):
    program = BUILD / "tests" / "c" / "test_stores"
    result = subprocess.run([program, bucket.url], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert bucket.steps()
