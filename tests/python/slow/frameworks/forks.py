"""A server that imports a framework once, and forks for each case and for each job of a case.

A framework's runtime does not survive a fork, so a process that forks must not have computed.
"""

import importlib
import json
import os
import pickle
import runpy
import signal
import sys
import tempfile
import traceback
from pathlib import Path

KILLED = "killed"


class JobError(Exception):
    pass


def in_new_process(function, *arguments, **named):
    """What the function returns, or KILLED."""
    with tempfile.TemporaryFile() as result:
        pid = os.fork()
        if pid == 0:
            try:
                pickle.dump((function(*arguments, **named), None), result)
            except BaseException:
                pickle.dump((None, traceback.format_exc()), result)
            finally:
                result.flush()
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == -signal.SIGKILL:
            return KILLED
        if status:
            raise JobError(f"The process ended with status {status}.")
        result.seek(0)
        value, failure = pickle.load(result)
    if failure:
        raise JobError(failure)
    return value


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_example(name, folder):
    path = Path(__file__).parents[4] / "examples" / name
    runpy.run_path(str(path))["main"](str(folder))


def serve(modules):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    loaded = {name: importlib.import_module(f"{__package__}.{name}") for name in modules}
    for line in sys.stdin:
        module, case, folder = json.loads(line)
        try:
            failure = in_new_process(getattr(loaded[module], case), Path(folder))
        except JobError as error:
            failure = str(error)
        print(json.dumps(failure), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1:])
