"""Runs a function on several ranks: real processes, joined by gloo on loopback."""

import contextlib
import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

# Ranks are forked from a server that has paid for the imports once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["rank_training", "torch._dynamo", "pytest"])
PATIENCE = datetime.timedelta(minutes=3)


def _rank_main(rank, size, folder, function, arguments, options):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if size > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", PATIENCE, size, rank)
    try:
        result = function(rank, *arguments, **options)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        result = error
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    # A rank that left now would break the last collective of a slower one.
    if size > 1 and not isinstance(result, BaseException):
        with contextlib.suppress(RuntimeError):
            dist.barrier()
    os._exit(0)


def outcomes(size, function, *arguments, **options):
    """What ``function(rank, ...)`` returned or raised on each rank, or the exit code if it died."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            CONTEXT.Process(
                target=_rank_main, args=(rank, size, folder, function, arguments, options)
            )
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(2 * PATIENCE.total_seconds())
                assert process.exitcode is not None, "a rank hangs"
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        return [
            process.exitcode or pickle.loads(Path(folder, str(rank)).read_bytes())
            for rank, process in enumerate(ranks)
        ]


def on_ranks(size, function, *arguments, **options):
    """The same, where no rank may fail."""
    results = outcomes(size, function, *arguments, **options)
    for result in results:
        if isinstance(result, BaseException):
            raise result
        assert not isinstance(result, int), f"a rank died with {result}"
    return results
