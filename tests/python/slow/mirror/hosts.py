"""Two hosts, each with a network stack and a disk of its own, on a switch that MinIO is on too.

Run as a module, inside namespaces of its own, it strikes a torchrun job with one fault after
another and leaves the results in a folder. Nothing here can reach the machine's own network.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from .servers import PATIENCE, REGION, Gate, Minio, Proxy, eventually
from .support import Bucket

SWITCH = "10.0.0.254"
JOB = Path(__file__).with_name("host_job.py")


def ip(words, *inside):
    subprocess.run([*inside, "ip", *words.split()], check=True)


class Host:
    def __init__(self, index, folder):
        self.index, self.folder, self.job = index, folder, None
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", "echo && exec sleep infinity"],
            stdout=subprocess.PIPE,
        )
        holder.stdout.readline()
        self.inside = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        self.disk = Path(f"/proc/{holder.pid}/root{folder}/disk")
        subprocess.run([*self.inside, "mount", "-t", "tmpfs", "disk", folder / "disk"], check=True)
        ip(f"link add cable{index} type veth peer name eth0 netns {holder.pid}")
        ip(f"link set cable{index} master switch up")
        ip(f"address add 10.0.0.{index + 1}/24 dev eth0", *self.inside)
        ip("link set eth0 up", *self.inside)
        ip("link set lo up", *self.inside)

    def start(self, port, *arguments):
        """The job has a process namespace too, so that one kill ends all of it at once."""
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--nproc-per-node=1",
        ]
        torchrun += [f"--node-rank={self.index}", "--master-addr=10.0.0.1", f"--master-port={port}"]
        alone = ["unshare", "--pid", "--kill-child", "--mount-proc"]
        self.job = subprocess.Popen([*self.inside, *alone, *torchrun, JOB, self.folder, *arguments])

    def kill(self):
        """`unshare` ends only once every process in the namespace has."""
        first = Path(f"/proc/{self.job.pid}/task/{self.job.pid}/children").read_text()
        os.kill(int(first), signal.SIGKILL)
        self.job.wait()

    def wipe(self):
        for run in self.disk.iterdir():
            shutil.rmtree(run)

    def plug(self, state):
        ip(f"link set cable{self.index} {state}")


class Cluster:
    def __init__(self, program, folder):
        self.folder = folder
        (folder / "disk").mkdir()
        ip("link set lo up")
        ip("link add switch type bridge")
        ip(f"address add {SWITCH}/24 dev switch")
        ip("link set switch up")
        minio = Minio(program, folder)
        eventually(minio.is_ready)
        self.proxy = Proxy(minio.port, address=SWITCH)
        self.bucket = Bucket(minio.client("s3"), "")
        os.environ.update(
            AWS_ENDPOINT_URL=self.proxy.url,
            AWS_ACCESS_KEY_ID=minio.access_key,
            AWS_SECRET_ACCESS_KEY=minio.secret_key,
            AWS_REGION=REGION,
            GLOO_SOCKET_IFNAME="eth0",
        )
        self.hosts = [Host(index, folder) for index in range(2)]

    def until(self, condition):
        def holds():
            assert all(host.job.poll() is None for host in self.hosts), "The job has ended."
            return condition()

        eventually(holds)

    def train_into_a_save(self, run):
        """Step 2 is then in the mirror, and the save of step 4 is under way."""
        self.until(lambda: f"{run}/000001-step-2/manifest.json" in self.bucket.names())
        (self.folder / f"{run}.mirrored").touch()
        self.until(lambda: len(list(self.folder.glob(f"{run}.saving.*"))) == 2)
        assert all((host.disk / run / "000002.unfinished").is_dir() for host in self.hosts)

    def train_into_an_upload(self, run, rank):
        gate, file = Gate(), f"{run}/000002-step-4/data-{rank:05}-"
        self.proxy.spoil(lambda request: request.sends_data and file in request.path, gate)
        self.train_into_a_save(run)
        (self.folder / f"{run}.go").touch()
        self.until(gate.reached.is_set)

    def kill_in_a_save(self, run):
        self.train_into_a_save(run)
        self.hosts[1].kill()

    def kill_in_an_upload(self, run):
        self.train_into_an_upload(run, 1)
        self.hosts[1].kill()

    def wipe_the_first_host(self, run):
        self.train_into_an_upload(run, 0)
        for host in reversed(self.hosts):
            host.kill()
        self.hosts[0].wipe()

    def cut_the_network(self, run):
        self.train_into_a_save(run)
        self.hosts[1].plug("down")

    def strike(self, faults):
        """Each job first finishes the run that the last fault struck, and then begins the next."""
        for index, (struck, run) in enumerate(
            zip(["none", *faults], [*faults, "none"], strict=True)
        ):
            for host in self.hosts:
                host.plug("up")
                host.start(29500 + index, self.bucket.url, struck, run)
            if run != "none":
                getattr(self, run)(run)
                (self.folder / f"{run}.go").touch()
                (self.folder / f"{run}.struck").touch()
            statuses = [host.job.wait(PATIENCE) for host in self.hosts]
            assert all((status == 0) == (run == "none") for status in statuses), statuses


if __name__ == "__main__":
    cluster = Cluster(Path(sys.argv[1]), Path(sys.argv[2]))
    cluster.strike(sys.argv[3:])
    names = [name for name in cluster.bucket.names() if name.endswith("manifest.json")]
    (cluster.folder / "mirrored.json").write_text(json.dumps(names))
