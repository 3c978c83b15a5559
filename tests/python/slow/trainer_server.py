"""Runs training jobs in processes of their own, forked from one that has done the slow imports.

A module of jobs has ``job(folder, record, **options)``, which tells ``record`` what happens.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import waypost
from command_support import report


@dataclass
class Outcome:
    status: int
    events: list
    output: str

    def of(self, *kinds):
        return [event for event in self.events if event[0] in kinds]

    @property
    def warnings(self):
        return [event[1] for event in self.of("warning")]

    @property
    def work(self):
        return self.of("batch", "validation", "epoch end", "weights")


class Jobs:
    def __init__(self, server):
        self.server = server
        self.straight_runs = {}

    def run(self, folder, expect=0, **options):
        folder.mkdir(exist_ok=True)
        print(json.dumps([str(folder), options]), file=self.server.stdin, flush=True)
        status = int(self.server.stdout.readline())
        events = [json.loads(line) for line in (folder / "events").read_text().splitlines()]
        outcome = Outcome(status, events, (folder / "output").read_text())
        assert status == expect, outcome.output
        return outcome

    def killed(self, folder, step, **options):
        """The job dies by SIGKILL in the first batch after the checkpoint of ``step``."""
        return self.run(folder, -signal.SIGKILL, kill_after=step, **options)

    def straight(self, folder, **options):
        """The uninterrupted run, which saves only at its end."""
        key = json.dumps(options, sort_keys=True)
        if key not in self.straight_runs:
            self.straight_runs[key] = self.run(folder / "straight", run={}, **options)
        return self.straight_runs[key]

    def resumed_after_kills(self, folder, steps, **options):
        """The work of all the processes together, less the batch that each kill lost."""
        work = []
        for step in steps:
            work += self.killed(folder / "job", step, **options).work[:-1]
        return work + self.run(folder / "job", **options).work

    def resume_after_a_late_kill(self, folder, run_folder, **options):
        """The resume's event in the log, where the job repeats steps 5 to 7."""
        options["run"] = {"every_steps": 4}
        self.killed(folder, 7, **options)
        self.run(folder, **options)
        assert all("loss" in row for row in waypost.history(folder / run_folder))
        events = report("log", folder / run_folder)["events"]
        return next(each for each in events if each["event"] == "resume")


@contextmanager
def serving(module):
    with subprocess.Popen(
        [sys.executable, __file__, module], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        yield Jobs(server)


def run_job(module, folder, options):
    os.chdir(folder)
    with open("output", "w") as output, open("events", "w", buffering=1) as events:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)

        def record(*event):
            print(json.dumps(event), file=events)

        def note_warning(message, category, *_):
            if category.__module__.startswith("waypost"):
                record("warning", str(message))

        warnings.showwarning = note_warning
        try:
            if "script" in options:
                sys.argv = options["script"]
                runpy.run_path(sys.argv[0], run_name="__main__")
            else:
                module.job(Path(folder), record, **options)
        except SystemExit as stop:
            return stop.code or 0
        except BaseException:
            traceback.print_exc()
            return 1
        finally:
            sys.stdout.flush()
    return 0


def serve(name):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # A collection would make each job copy all the pages that it shares with the server.
    gc.disable()
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os.setpgid(0, 0)
            signal.alarm(300)  # a job that hangs must not outlive the tests
            os._exit(run_job(module, *json.loads(line)))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
