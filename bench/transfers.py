"""Uploads and downloads by one rank and by four, where each rank's bandwidth is limited.

MinIO runs on loopback. Each rank reaches it through a proxy of its own, which lets so many bytes a
second through, over all connections together. The state is the same in every row, sharded by rows.
An upload is timed from the commit to the end of ``close``, and a resume is the opening of the run.
"""

import argparse
import contextlib
import logging
import os
import shutil
import socket
import socketserver
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones

import waypost

ROOT = Path(__file__).resolve().parents[1]
TENSORS = 16


class Relay(socketserver.BaseRequestHandler):
    server: "Throttle"

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            back = threading.Thread(target=self.pump, args=(target, self.request))
            back.start()
            self.pump(self.request, target)
            back.join()

    def pump(self, source: socket.socket, sink: socket.socket) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while block := source.recv(1 << 16):
                self.server.wait_for_turn(len(block))
                sink.sendall(block)
            sink.shutdown(socket.SHUT_WR)


class Throttle(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target_port: int, bytes_per_second: float) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        self.target_port, self.bytes_per_second = target_port, bytes_per_second
        self.lock, self.free_at = threading.Lock(), 0.0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def wait_for_turn(self, size: int) -> None:
        with self.lock:
            now = time.monotonic()
            # A little credit makes up for sleeps that end late.
            self.free_at = turn = max(self.free_at, now - 0.02) + size / self.bytes_per_second
        time.sleep(max(0, turn - now))


def measure(rank: int, size: int, folder: Path, port: int, arguments: Any) -> None:
    logging.getLogger("waypost").setLevel(logging.WARNING)
    throttle = Throttle(port, arguments.rate * 1e6)
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{throttle.server_address[1]}"
    dist.init_process_group("gloo", f"file://{folder}/store-{size}", rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))
    rows = round(arguments.size * 1e6 / TENSORS / 4096)
    state = {
        str(i): ones(rows, 1024, device_mesh=mesh, placements=[Shard(0)]) for i in range(TENSORS)
    }

    def resume(directory: Path, **options: Any) -> float:
        dist.barrier()
        began = time.monotonic()
        with waypost.Run(directory, state, **options) as run:
            dist.barrier()
            assert run.step == 1
            return time.monotonic() - began

    for shared in (True, False)[:size]:
        times: list[list[float]] = []
        for round_ in range(arguments.rounds):
            name = f"{size}-{shared}-{round_}"
            nodes = [
                folder / name / str(0 if shared else (rank + shift) % size) for shift in (0, 1)
            ]
            options: dict[str, Any] = dict(shared=shared, mirror=f"s3://bench/{name}")
            with waypost.Run(nodes[0], state, every_steps=1, **options) as run:
                run.advance()
                run.wait()
                began = time.monotonic()
            times.append([time.monotonic() - began])
            if not shared:
                times[-1].append(resume(nodes[1], shared=False))
            dist.barrier()
            if rank == 0:
                shutil.rmtree(folder / name)
            times[-1].insert(1, resume(nodes[0], **options))
        cells = [
            f"{statistics.median(t):.2f} ({min(t):.2f}-{max(t):.2f})"
            for t in zip(*times, strict=True)
        ]
        if rank == 0:
            cells += [""] * shared
            print(f"| {size} | `shared={shared}` | {' | '.join(cells)} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    sys.path.insert(0, str(ROOT / "tests" / "python" / "slow" / "mirror"))
    import servers  # type: ignore[import-not-found]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=64, help="of the state, in MB")
    parser.add_argument("--rate", type=float, default=4, help="for each rank, in MB/s")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        minio = servers.Minio(servers.install_minio(ROOT / "build" / "minio"), Path(folder))
        try:
            servers.eventually(minio.is_ready)
            minio.client("s3").create_bucket(Bucket="bench")
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                del os.environ[name]
            os.environ.update(
                AWS_ACCESS_KEY_ID=minio.access_key,
                AWS_SECRET_ACCESS_KEY=minio.secret_key,
                AWS_REGION=servers.REGION,
                AWS_EC2_METADATA_DISABLED="true",
                GLOO_SOCKET_IFNAME="lo",
                no_proxy="127.0.0.1",
            )
            print(f"{arguments.size:g} MB, at {arguments.rate:g} MB/s for each rank\n")
            print(
                "| Ranks | Folder | Upload, s | Resume from the mirror, s | From other nodes, s |"
            )
            print("|---|---|---|---|---|", flush=True)
            for size in (1, 4):
                torch.multiprocessing.spawn(
                    measure, (size, Path(folder), minio.port, arguments), size
                )
        finally:
            minio.stop()


if __name__ == "__main__":
    main()
