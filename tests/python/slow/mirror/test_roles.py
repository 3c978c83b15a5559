"""From Python, credentials come from botocore's chain."""

import datetime
import subprocess
import sys
import time
from pathlib import Path

import pytest

import waypost

from .roles import Roles
from .servers import PATIENCE, refusal
from .support import command, steps, train

ARN = "arn:aws:iam::000000000000:role/"


@pytest.fixture
def roles(minio, monkeypatch):
    """A machine that has a role, and no keys."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with Roles(minio) as roles:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", roles.url)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", roles.url)
        yield roles


def signers(proxy):
    lines = [request.headers["authorization"] for request in proxy.requests]
    return list(dict.fromkeys(line.split("Credential=")[1].split("/")[0] for line in lines))


def be_a_pod(monkeypatch):
    Path("token").write_text("token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(Path("token").resolve()))
    monkeypatch.setenv("AWS_ROLE_ARN", ARN + "pod")


def test_the_role_that_boto3_would_take_signs_and_is_fetched_once(
    bucket, proxy, roles, monkeypatch
):
    def signs(role):
        proxy.requests.clear()
        assert steps(bucket.url) == steps(bucket.url) == [1]
        assert [roles.issued[key] for key in signers(proxy)] == [role]

    train("run", 1, mirror=bucket.url)
    signs("machine")
    assert len(roles.issued) == 1
    Path("credentials").write_text("[default]\naws_access_key_id = a\naws_secret_access_key = b\n")
    be_a_pod(monkeypatch)
    signs("pod")
    monkeypatch.setenv("AWS_PROFILE", "it's")
    for role in ("first", "second"):
        Path("config").write_text(
            f'[profile "it\'s"]\nrole_arn = {ARN}{role}\nsource_profile = default\n'
        )
        signs(role)


def test_keys_that_are_refused_are_fetched_again(bucket, proxy, roles):
    proxy.spoil(lambda request: request.sends_data, refusal(400, "ExpiredToken"))
    train("run", 1, mirror=bucket.url)
    assert bucket.steps() == [1]
    assert signers(proxy) == list(roles.issued)
    assert len(roles.issued) == 2


def test_keys_are_renewed_when_they_expire_also_while_python_exits(bucket, proxy, roles):
    def outlast(exchange):
        time.sleep(roles.lifetime.total_seconds())
        roles.lifetime = datetime.timedelta(hours=2)
        exchange.relay()

    roles.lifetime = datetime.timedelta(seconds=4)
    proxy.spoil(lambda request: request.sends_data, outlast)
    script = (
        "import numpy, sys, waypost\n"
        "run = waypost.Run('run', {'w': numpy.zeros(3)},"
        " every_steps=1, mirror=sys.argv[1])\n"
        "run.advance()\n"
    )
    subprocess.run([sys.executable, "-c", script, bucket.url], check=True, timeout=PATIENCE)
    assert bucket.steps() == [1]
    first = next(request for request in proxy.requests if request.sends_data)
    assert signers(proxy)[-1] not in first.headers["authorization"]


def test_a_refused_role_is_named_and_no_other_signs(bucket, proxy, roles, monkeypatch):
    be_a_pod(monkeypatch)
    roles.refuses = True
    with pytest.raises(waypost.StorageError, match=r"AssumeRoleWithWebIdentity.*Not this role"):
        steps(bucket.url)
    assert proxy.requests == []


def test_no_credentials_at_all_get_advice(bucket, roles, monkeypatch):
    monkeypatch.delenv("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    with pytest.raises(waypost.UsageError, match="Set AWS_ACCESS_KEY_ID"):
        steps(bucket.url)


def test_the_command_refuses_a_recipe_that_would_sign_as_the_machine(
    bucket, proxy, roles, monkeypatch
):
    be_a_pod(monkeypatch)
    monkeypatch.setenv("AWS_PROFILE", "waypost")
    Path("config").write_text(
        "[default]\nregion = us-east-1\n[profile waypost]\n"
        "credential_process = aws configure export-credentials --profile default\n"
    )
    assert "env -u AWS_PROFILE aws" in command("ls", bucket.url, status=2)
    assert proxy.requests == []
