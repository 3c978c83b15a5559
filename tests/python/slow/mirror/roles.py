"""A container's credential endpoint and STS, on loopback. Their keys are MinIO's, and work."""

import datetime
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs


class Desk(BaseHTTPRequestHandler):
    def do_GET(self):
        keys = self.server.issue("machine")
        self.answer(json.dumps({**keys, "Token": keys["SessionToken"]}))

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        action = form["Action"][0]
        if self.server.refuses:
            return self.answer(
                "<ErrorResponse><Error><Code>AccessDenied</Code><Message>Not this role.</Message>"
                "</Error></ErrorResponse>",
                403,
            )
        keys = self.server.issue(form["RoleArn"][0].rpartition("/")[2])
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        return self.answer(
            f"<{action}Response><{action}Result><Credentials>{fields}</Credentials>"
            f"</{action}Result></{action}Response>"
        )

    def answer(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Roles(ThreadingHTTPServer):
    def __init__(self, minio):
        super().__init__(("127.0.0.1", 0), Desk)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sts = minio.client("sts")
        self.lifetime = datetime.timedelta(hours=2)
        self.refuses = False
        self.issued = {}  # the role of each access key
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def issue(self, role):
        found = self.sts.assume_role(RoleArn="arn:aws:iam::0:role/test", RoleSessionName="test")
        keys = found["Credentials"]
        self.issued[keys["AccessKeyId"]] = role
        end = datetime.datetime.now(datetime.UTC) + self.lifetime
        return {**keys, "Expiration": end.isoformat()}

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
