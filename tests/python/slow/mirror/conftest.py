"""Every test has its own bucket, proxy and environment."""

import os
import shutil
from pathlib import Path

import pytest

from .servers import REGION, Minio, Proxy, eventually, install_minio
from .support import Bucket

BUILD = Path(os.environ.get("WAYPOST_BUILD", Path(__file__).resolve().parents[4] / "build"))


@pytest.fixture(scope="package")
def minio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    server = Minio(install_minio(BUILD / "minio"), folder)
    try:
        eventually(server.is_ready)
        yield server
    finally:
        server.stop()
        shutil.rmtree(folder)


@pytest.fixture(scope="package")
def s3(minio):
    return minio.client("s3")


@pytest.fixture
def proxy(minio):
    with Proxy(minio.port) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path, minio, proxy):
    for name in list(os.environ):
        if name.startswith(("AWS_", "WAYPOST_S3_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    monkeypatch.setenv("AWS_REGION", REGION)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture
def bucket(s3):
    """Its prefix has all that signing and listing can get wrong."""
    return Bucket(s3, "my runs/café+ü=1&%20~日本/")
