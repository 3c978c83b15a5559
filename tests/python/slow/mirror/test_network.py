"""Credentials, TLS, and a network that misbehaves."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from .servers import PATIENCE, Exchange, Gate, Proxy, refusal
from .support import INTERRUPTIBLE, MIB, THREE_PARTS, command, contents, train


def lists(request):
    return "list-type" in request.query


def writes_manifest(request):
    return request.method == "PUT" and request.path.endswith("manifest.json")


def sends_part(request):
    return request.sends_data and "partNumber" in request.query


def any_request(request):
    return True


def test_a_push_outlasts_faults_at_every_stage(bucket, proxy):
    train("run", 2, THREE_PARTS)
    proxy.spoil(lists, refusal(503, "SlowDown"), times=2)
    proxy.spoil(lists, Exchange.cut_reply)
    proxy.spoil(lists, lambda exchange: exchange.answer(200, b"<ListBucketResult><Name>"))
    proxy.spoil(lambda r: r.method == "POST" and "uploads" in r.query, Exchange.lose_reply)
    proxy.spoil(sends_part, Exchange.drop, times=2)
    proxy.spoil(sends_part, refusal(400, "RequestTimeout"))
    proxy.spoil(lambda request: request.copies, refusal(200, "InternalError"), times=2)
    proxy.spoil(lambda request: request.completes, refusal(200, "InternalError"))
    proxy.spoil(lambda request: request.completes, Exchange.lose_reply)
    proxy.spoil(writes_manifest, Exchange.lose_reply)
    command("push", "run", bucket.url)
    assert proxy.all_faults_struck()
    assert sum(r.size for r in proxy.requests if r.sends_data and "step-2" in r.path) < MIB
    assert bucket.contents() == contents("run")
    assert bucket.uploads() == []


def test_a_pull_outlasts_faults(bucket, proxy):
    train("run", 1, THREE_PARTS)
    command("push", "run", bucket.url)
    proxy.spoil(lambda request: request.path.endswith("manifest.json"), Exchange.cut_reply)
    proxy.spoil(lambda request: request.reads_data, Exchange.cut_reply, times=3)
    proxy.spoil(lambda request: request.reads_data, refusal(503, "SlowDown"), times=2)
    proxy.spoil(lambda request: request.reads_data, Exchange.drop)
    command("pull", bucket.url, "copy")
    assert proxy.all_faults_struck()
    assert contents("copy") == contents("run")


def test_a_request_that_stalls_is_given_up_and_sent_again(bucket, proxy, monkeypatch):
    train("run", 1)
    monkeypatch.setenv("WAYPOST_S3_TIMEOUT", "2s")
    proxy.spoil(lambda request: request.sends_data, Exchange.stall)
    command("push", "run", bucket.url)
    assert proxy.all_faults_struck()
    assert bucket.contents() == contents("run")


def test_bytes_changed_on_the_way_up_are_sent_again(bucket, proxy):
    def change(exchange):
        exchange.body = exchange.body[::-1]
        exchange.relay()

    train("run", 1)
    proxy.spoil(lambda request: request.sends_data, change)
    command("push", "run", bucket.url)
    assert proxy.all_faults_struck()
    assert bucket.contents() == contents("run")


def test_an_error_inside_a_200_reply_is_a_failure(bucket, proxy, monkeypatch):
    train("run", 1, THREE_PARTS)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    proxy.spoil(lambda request: request.completes, refusal(200, "InternalError"), times=None)
    said = command("push", "run", bucket.url, status=3)
    assert "InternalError" in said
    assert "Tried 2 times" in said
    assert bucket.steps() == []
    assert bucket.uploads() == []


def test_a_server_without_copies_or_conditions_still_works(bucket, proxy):
    train("run", 2, 2 * MIB)
    proxy.spoil(lambda request: request.copies, refusal(501, "NotImplemented"))
    proxy.spoil(lambda r: "if-none-match" in r.headers, refusal(501, "NotImplemented"))
    command("push", "run", bucket.url)
    assert proxy.all_faults_struck()
    assert bucket.contents() == contents("run")


def test_a_manifest_that_appears_meanwhile_is_not_overwritten(bucket, proxy):
    def overtake(exchange):
        bucket.write("000001-step-1/manifest.json", b"theirs")
        exchange.relay()

    train("run", 1)
    proxy.spoil(writes_manifest, overtake)
    assert "Another writer" in command("push", "run", bucket.url, status=3)
    assert bucket.read("000001-step-1/manifest.json") == b"theirs"


def test_no_manifest_follows_data_that_was_swept_meanwhile(bucket, proxy):
    def sweep(exchange):
        reply = exchange.ask_server()
        bucket.delete("000001-step-1/data-00001.safetensors")
        exchange.answer(*reply)

    train("run", 1)
    proxy.spoil(lambda request: request.sends_data, sweep)
    said = command("push", "run", bucket.url, status=3)
    assert bucket.steps() == []
    assert "data-00001.safetensors" in said


def test_a_failed_download_is_not_taken_for_damage(bucket, proxy):
    train("run", 2)
    command("push", "run", bucket.url)
    proxy.spoil(lambda request: request.reads_data, refusal(403, "AccessDenied"))
    assert "AccessDenied" in command("pull", bucket.url, "copy", "--newest", status=3)
    assert not list(Path("copy").glob("0*"))


def test_parts_travel_together_and_ctrl_c_aborts_them(bucket, proxy):
    train("run", 1, THREE_PARTS)
    gates = [Gate(), Gate(), Gate()]
    for gate in gates:
        proxy.spoil(sends_part, gate)
    with subprocess.Popen([*INTERRUPTIBLE, "waypost", "push", "run", bucket.url]) as push:
        try:
            assert all(gate.reached.wait(PATIENCE) for gate in gates)
            assert len(bucket.uploads()) == 1
        finally:
            push.send_signal(signal.SIGINT)
    assert push.returncode == -signal.SIGINT
    assert bucket.uploads() == []
    assert bucket.steps() == []


def test_the_region_of_the_bucket_is_learned(bucket, monkeypatch):
    train("run", 1)
    monkeypatch.delenv("AWS_REGION")
    command("push", "run", bucket.url)
    assert bucket.steps() == [1]


def make_certificate(name, address):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subject = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{address}"]
    files = ["-keyout", name, "-out", name]
    subprocess.run(["openssl", "req", "-x509", *key, *subject, *files], check=True)
    return name


def test_tls_needs_a_trusted_certificate_for_the_right_host(bucket, minio, monkeypatch):
    train("run", 1, THREE_PARTS)
    with Proxy(minio.port, make_certificate("other.pem", "127.0.0.2")) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_CA_BUNDLE", "other.pem")
        assert "not trusted" in command("push", "run", bucket.url, status=3)
        assert proxy.requests == []
    with Proxy(minio.port, make_certificate("right.pem", "127.0.0.1")) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.delenv("AWS_CA_BUNDLE")
        assert "AWS_CA_BUNDLE" in command("push", "run", bucket.url, status=3)
        assert proxy.requests == []
        monkeypatch.setenv("AWS_CA_BUNDLE", "right.pem")
        command("push", "run", bucket.url)
        command("pull", bucket.url, "copy")
    assert contents("copy") == contents("run")


@pytest.fixture
def session(minio, monkeypatch):
    """Makes temporary credentials, and takes the lasting ones out of the environment."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    sts = minio.client("sts")

    def issue():
        found = sts.assume_role(RoleArn="arn:aws:iam::0:role/test", RoleSessionName="test")
        return {
            **found["Credentials"],
            "Expiration": found["Credentials"]["Expiration"].isoformat(),
        }

    return issue


def test_a_profile_supplies_a_session_token(bucket, session):
    train("run", 1)
    keys = session()
    Path("credentials").write_text(
        f"[default]\naws_access_key_id = {keys['AccessKeyId']}\n"
        f"aws_secret_access_key = {keys['SecretAccessKey']}\n"
        f"aws_session_token = {keys['SessionToken']}\n"
    )
    command("push", "run", bucket.url)
    assert bucket.contents() == contents("run")


def supply_by_process(keys):
    Path("config").write_text("[default]\ncredential_process = echo >>calls; cat keys.json\n")
    Path("keys.json").write_text(json.dumps({"Version": 1, **keys}))


def test_a_credential_process_runs_again_when_its_token_is_refused(bucket, proxy, session):
    def expire(exchange):
        supply_by_process(second)
        refusal(400, "ExpiredToken")(exchange)

    train("run", 1)
    first, second = session(), session()
    supply_by_process(first)
    proxy.spoil(lambda request: request.sends_data, expire)
    command("push", "run", bucket.url)
    assert Path("calls").read_text() == "\n" * 2
    assert proxy.requests[0].headers["x-amz-security-token"] == first["SessionToken"]
    assert proxy.requests[-1].headers["x-amz-security-token"] == second["SessionToken"]


def test_a_credential_process_runs_again_once_its_keys_expire(bucket, proxy, session):
    def renew(exchange):
        supply_by_process(session())
        exchange.relay()

    train("run", 1)
    supply_by_process({**session(), "Expiration": "2001-01-01T00:00:00Z"})
    proxy.spoil(any_request, renew)
    command("push", "run", bucket.url)
    assert Path("calls").read_text() == "\n" * 2


def test_secrets_stay_out_of_messages(bucket, proxy, session):
    train("run", 1)
    keys = session()
    supply_by_process(keys)
    proxy.spoil(any_request, refusal(403, "InvalidToken", f"Bad: {keys['SessionToken']}"))
    said = command("push", "run", bucket.url, status=3)
    assert "InvalidToken" in said
    assert keys["SessionToken"][:20] not in said

    supply_by_process({**keys, "SecretAccessKey": "hunter2hunter2"})
    said = command("push", "run", bucket.url, status=3)
    assert "SignatureDoesNotMatch" in said
    assert "hunter2" not in said
    assert keys["SessionToken"][:20] not in said


def test_a_proxys_password_stays_out_of_messages(bucket, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "htp://me:hunter2@"))
    said = command("ls", bucket.url, status=3)
    assert "http_proxy" in said
    assert "hunter2" not in said


def test_with_no_credentials_nothing_is_sent(bucket, proxy, session):
    train("run", 1)
    assert "AWS_ACCESS_KEY_ID" in command("push", "run", bucket.url, status=2)
    assert proxy.requests == []
