"""The job that torchrun runs on the hosts of hosts.py."""

import datetime
import os
import pickle
import sys
import time
from pathlib import Path

import torch.distributed as dist

from rank_training import train, train_without_waypost

STEPS = 7
folder, url, struck, fresh = Path(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=2))
rank = dist.get_rank()


def wait_for(name):
    while not (folder / name).exists():
        time.sleep(0.01)


def keep_pace_with_the_test(run):
    if run.step == 2:
        run.wait()
        wait_for(f"{fresh}.mirrored")
    if run.step == 4:
        (folder / f"{fresh}.saving.{rank}").touch()
        wait_for(f"{fresh}.go")
        run.wait()
        wait_for(f"{fresh}.struck")


def job(run, **options):
    options |= dict(shared=False, mirror=f"{url}/{run}", keep_last=2)
    return train(rank, folder / "disk" / run, "fsdp", STEPS, **options)


result = train_without_waypost(rank, "fsdp", STEPS) if struck == "none" else job(struck)
(folder / f"{struck}.{rank}.pickle").write_bytes(pickle.dumps(result))
dist.barrier()
if fresh != "none":
    # A cut cable shows only by the time-out.
    job(fresh, after_step=keep_pace_with_the_test, timeout=10 if "cut" in fresh else None)
os._exit(0)
