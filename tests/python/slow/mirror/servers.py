"""A real S3 server on loopback, and a proxy that spoils chosen requests on their way to it."""

import contextlib
import http.client
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

REGION = "eu-test-1"
PATIENCE = 120


def eventually(condition):
    """Polls for something that another process will bring about."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It did not come about."
        time.sleep(0.02)


def install_minio(prefix: Path) -> Path:
    program = prefix / "bin" / "minio"
    if not program.exists():
        if not shutil.which("micromamba"):
            raise RuntimeError(
                "These tests install conda-forge's minio-server with micromamba, which is not on "
                f"PATH. Install micromamba, or put a MinIO server at {program}."
            )
        command = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
        subprocess.run(
            [*command, "--override-channels", "-c", "conda-forge", "minio-server"], check=True
        )
    return program


class Minio:
    def __init__(self, program: Path, folder: Path):
        self.access_key = "test" + secrets.token_hex(6)
        self.secret_key = secrets.token_hex(20)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = folder / "log"
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_SITE_REGION": REGION,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "on",  # allows the root disk, and reserves little memory
        }
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [program, "server", "--address", f"127.0.0.1:{self.port}", folder / "data"],
                env=environment,
                stdout=log,
                stderr=log,
            )

    def is_ready(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            try:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200
            except OSError:
                return False

    def client(self, service):
        return boto3.session.Session(self.access_key, self.secret_key, region_name=REGION).client(
            service, endpoint_url=self.url, config=Config(proxies={}, defaults_mode="legacy")
        )

    def shorten_page(self, exchange):
        """A fault that asks for one key only, and signs the changed request again."""
        exchange.path += "&max-keys=1"
        request = AWSRequest("GET", self.url + exchange.path)
        S3SigV4Auth(Credentials(self.access_key, self.secret_key), "s3", REGION).add_auth(request)
        exchange.headers = request.headers
        exchange.relay()

    def stop(self):
        self.process.kill()
        self.process.wait()


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    size: int

    @property
    def copies(self):
        return "x-amz-copy-source" in self.headers

    @property
    def completes(self):
        return self.method == "POST" and "uploadId" in self.query

    @property
    def sends_data(self):
        return self.method == "PUT" and self.path.endswith(".safetensors") and not self.copies

    @property
    def reads_data(self):
        return self.method == "GET" and self.path.endswith(".safetensors")


class Exchange(BaseHTTPRequestHandler):
    """One request at the proxy. A fault is a function that answers it in place of `relay`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size)
        if len(self.body) < size:
            return self.drop()
        parts = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(parts.query, True).items()}
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(parts.path), query, headers, size)
        return self.server.choose(request)(self)

    do_GET = do_PUT = do_POST = do_DELETE = serve

    def ask_server(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.target_port)
        with contextlib.closing(connection):
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            connection.request(self.command, self.path, self.body, headers)
            reply = connection.getresponse()
            kept = [(name, value) for name, value in reply.getheaders() if name.lower() == "etag"]
            return reply.status, reply.read(), kept

    def answer(self, status, body, headers=(), claimed_size=None):
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Content-Length", str(claimed_size or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def relay(self):
        self.answer(*self.ask_server())

    def drop(self):
        self.close_connection = True

    def lose_reply(self):
        self.ask_server()
        self.drop()

    def cut_reply(self):
        status, body, headers = self.ask_server()
        self.answer(status, body[: len(body) // 2], headers, claimed_size=len(body))
        self.drop()

    def stall(self):
        self.rfile.read(1)  # returns once the client has hung up
        self.drop()

    def log_message(self, *_):
        pass


def refusal(status, code, message="Refused by the test."):
    body = f"  <Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return lambda exchange: exchange.answer(status, body)


class Gate:
    """A fault that holds requests back until it is opened."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, exchange):
        self.reached.set()
        self.opened.wait()
        exchange.relay()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, target_port, certificate=None, address="127.0.0.1"):
        super().__init__((address, 0), Exchange)
        self.target_port = target_port
        self.requests = []
        self.rules = []
        self.lock = threading.Lock()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if certificate else 'http'}://{address}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def spoil(self, matches, fault, times=1):
        """Applies `fault` to the next requests that match; to all of them if `times` is None."""
        self.rules.append([matches, fault, times])

    def choose(self, request):
        with self.lock:
            self.requests.append(request)
            for rule in self.rules:
                matches, fault, times = rule
                if times != 0 and matches(request):
                    rule[2] = times and times - 1
                    return fault
        return Exchange.relay

    def all_faults_struck(self):
        return all(times == 0 for _, _, times in self.rules)

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""

    def __exit__(self, *_):
        for _, fault, _ in self.rules:
            if isinstance(fault, Gate):
                fault.opened.set()
        self.shutdown()
        self.server_close()
