"""The examples for Accelerate and Fabric, killed in the step after a given one."""

import os
import runpy
import signal
from pathlib import Path

import accelerate  # noqa: F401
from lightning_jobs import start_ranks

import waypost

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"


def job(folder, record, example, ranks, kill_after=None):
    if ranks == 2:
        rank = "0" if start_ranks() else "1"
        launchers = {"ACCELERATE_USE_CPU": "true", "LT_CLI_USED": "1", "LT_DEVICES": "2"}
        os.environ.update(launchers, RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    advance = waypost.Run.advance

    def advance_or_die(run, loss):
        if os.environ.get("RANK", "0") == "0":
            record("batch", run.step, loss.item())
        if run.step == kill_after:
            run.wait()
            if os.environ.get("RANK", "0") == "0":
                os.killpg(0, signal.SIGKILL)
        advance(run, loss=loss)

    waypost.Run.advance = advance_or_die
    runpy.run_path(str(EXAMPLES / f"train_{example}.py"))["main"](str(folder / "run"))
