"""waypost check on torch jobs, and the commands that read what several ranks saved."""

import sys

import pytest

from command_support import command, report

pytestmark = pytest.mark.slow

JOB = """
import sys
import torch
import waypost
from waypost.torch import DataLoader

folder, fault = sys.argv[1:]
torch.manual_seed(0)
dataset = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4)
state = dict(model=model, optimizer=optimizer)
if fault != "scheduler":
    state["scheduler"] = scheduler
if fault == "loader":
    loader = torch.utils.data.DataLoader(dataset, batch_size=8, shuffle=True)
else:
    loader = state["data"] = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=1, seed=0)

with waypost.Run(folder, state) as run:
    for epoch in range(getattr(loader, "epoch", run.step // 5), 2):
        for x, y in loader:
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            run.advance(loss=loss)
"""

RANKS = """
import random, sys
import numpy as np
import torch
import torch.distributed as dist
import waypost

folder, rank, meeting = sys.argv[1], int(sys.argv[2]), sys.argv[3]
random.seed(0), np.random.seed(0), torch.manual_seed(0)
dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
state = dict(shared=torch.zeros(2), own=torch.zeros(2), total=0)
count = 0
with waypost.Run(folder, state) as run:
    while run.step < 3:
        count += 1
        state["shared"] += 1
        state["own"] += rank * count
        state["total"] += rank * count
        run.advance()
dist.destroy_process_group()
"""


@pytest.fixture
def check(tmp_path):
    def check(fault, status):
        (tmp_path / "job.py").write_text(JOB)
        return report("check", sys.executable, tmp_path / "job.py", "{}", fault, status=status)

    return check


def test_job_with_dropout_and_data_workers_is_exact(check):
    assert check("none", 0)["kills"] == [3, 4, 5, 6]


def test_plain_data_loader_is_found(check):
    found = check("loader", 1)
    assert (found["verdict"], found["step"], found["cause"]) == ("resumes wrongly", 4, "data order")
    assert "waypost.torch.DataLoader" in found["advice"]


def test_unlisted_scheduler_is_found(check):
    found = check("scheduler", 1)
    assert (found["step"], found["cause"]) == (4, "state that is not listed")
    assert [item["name"] for item in found["differences"]] == ["optimizer/param_groups/0/lr"]
    assert "scheduler" in found["advice"]


def test_fault_on_one_rank_is_found_and_shown(tmp_path, monkeypatch):
    (tmp_path / "ranks.py").write_text(RANKS)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    both = 'f=$(mktemp); "$@" 1 $f & "$@" 0 $f && wait $!'
    job = "sh", "-c", both, "sh", sys.executable, tmp_path / "ranks.py", "{}"
    found = report("check", "--keep", *job, status=1)
    assert (found["verdict"], found["step"]) == ("resumes wrongly", 2)
    differing = [(item["name"], item["rank"]) for item in found["differences"]]
    assert differing == [("total", 1), ("own", 1)]

    kept = next(tmp_path.glob("waypost-check-*"))
    text = command("diff", kept / "unbroken", kept / "resumed", status=1).stdout
    assert ["total", "rank", "1", "3", "->", "2"] in [line.split() for line in text.splitlines()]
    for rank, total in [(0, 0), (1, 3)]:
        shown = report("show", kept / "unbroken", "--rank", rank, "--stats", "--skip", "__rng__")
        shared, own = shown["tensors"]
        assert (shared["placement"], own["placement"]) == ("replicated", "per rank")
        assert own["stats"]["max"] == shown["values"][0]["value"] == total
