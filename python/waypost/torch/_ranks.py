"""The collectives that the C engine needs, over ``torch.distributed``.

They run on gloo connections of their own, so they never interleave with training's collectives,
and never wait on a GPU. Votes have a second set: a rank that saves alone then times out, and does
not meet the other ranks' votes. Neither is registered with torch, whose numbering of groups needs
every process of the job to create the same ones.
"""

import os
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._errors import RankTimeoutError, UsageError
from . import _buckets

T = TypeVar("T")

_DEFAULT_TIMEOUT = timedelta(minutes=10)
_ROLL_CALL_SECONDS = 2.0
_SHOWN_RANKS = 8
_runs_opened: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _timeout_of(group: Any) -> timedelta:
    """A job that lets one rank evaluate for an hour has told its group so."""
    for device in ("cpu", "cuda"):
        try:
            timeout: timedelta = group._get_backend(torch.device(device)).options._timeout
            return timeout
        except (RuntimeError, AttributeError):
            continue
    return _DEFAULT_TIMEOUT


def _under(prefix: str, store: Any) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def _private_store(group: Any) -> Any:
    """torchrun's store outlives a restart, with the addresses of the dead ranks in it."""
    number = _runs_opened[group] = _runs_opened.get(group, 0) + 1
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if _is_one_machine() else "0"
    store = dist.distributed_c10d._get_process_group_store(group)
    return _under(f"waypost/{attempt}/{number}", store)


def _is_one_machine() -> bool:
    """Each machine's agent counts restarts for itself, so their counts can differ."""
    return os.environ.get("GROUP_WORLD_SIZE") == "1"


class Ranks:
    def __init__(self, group: Any, timeout: timedelta) -> None:
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self.timeout_ns = int(timeout.total_seconds() * 1e9)
        self._store = _private_store(group)
        self._vote = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._work: Any = None
        self._gathers: Any = None
        self._votes: Any = None
        self._gathers = self._ask(lambda: self._connect("gathers", timeout))
        self._votes = self._ask(lambda: self._connect("votes", timeout))

    def _connect(self, name: str, timeout: timedelta) -> Any:
        store = _under(name, self._store)
        return dist.ProcessGroupGloo(store, self.rank, self.world_size, timeout)

    def after_resume(self) -> None:
        _buckets.replay()

    def hang_up(self) -> None:
        """Closes the connections, so that a rank that waits for this one fails at once."""
        self._gathers = None
        self._work = self._votes = None

    def _ask(self, collective: Callable[[], T]) -> T:
        try:
            return collective()
        except RuntimeError as error:
            # Only the text is kept, since the traceback would hold the connections open.
            cause = str(error).partition("\n")[0][:300]
        self._gathers = None
        raise RankTimeoutError(
            f"Rank {self.rank} got no answer from {self._call_roll()}, which may have died or not "
            f"have made this call ({cause}). A run that only one process opens needs group=False."
        )

    def _call_roll(self) -> str:
        """gloo names no rank. So those that saw the failure sign in, and the rest are named."""
        ranks = range(self.world_size)
        try:
            self._store.set(f"present/{self.rank}", "")
            time.sleep(_ROLL_CALL_SECONDS)
            names = [f"rank {r}" for r in ranks if not self._store.check([f"present/{r}"])]
        except RuntimeError:
            return "the others or from the job's store, which rank 0 or its launcher holds"
        if len(names) > _SHOWN_RANKS:
            names[_SHOWN_RANKS:] = [f"{len(names) - _SHOWN_RANKS} more"]
        return ", ".join(names) or "the others"

    def all_gather(self, mine: bytes) -> bytes:
        own = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
        rows = torch.empty(self.world_size, len(mine), dtype=torch.uint8, device="cpu")
        self._ask(lambda: self._gathers.allgather([list(rows)], [own]).wait())
        return rows.numpy().tobytes()

    def vote_start(self, vote: int) -> None:
        self._vote.fill_(vote)
        self._work = self._ask(lambda: self._votes.allreduce(self._vote, dist.ReduceOp.MAX))

    def vote_finish(self) -> int:
        self._ask(lambda: self._work.wait())
        self._work = None
        return int(self._vote)


def find_ranks(group: Any, timeout_ns: int) -> Ranks | None:
    if not (dist.is_available() and dist.is_initialized()):
        if group is None:
            return None
        raise UsageError("group was given, but torch.distributed is not initialised.")
    group = dist.group.WORLD if group is None or group is True else group
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group must be False or a process group of this rank's, not {group!r}.")
    if dist.get_world_size(group) == 1:
        return None
    return Ranks(
        group, timedelta(microseconds=timeout_ns / 1e3) if timeout_ns else _timeout_of(group)
    )
