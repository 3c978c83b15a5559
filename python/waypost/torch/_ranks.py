"""The collectives that the C engine needs, over ``torch.distributed``.

They run on gloo groups of their own, so they never interleave with training's collectives, and
never wait on a GPU. Votes have a second group: a rank that saves alone then times out, and does
not meet the other ranks' votes.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import RankTimeoutError, UsageError

_DEFAULT_TIMEOUT = timedelta(minutes=10)
# Pairs of groups that no open run is using, by training group and time-out.
_idle: weakref.WeakKeyDictionary[Any, dict[timedelta, list[tuple[Any, Any]]]] = (
    weakref.WeakKeyDictionary()
)


def _timeout_of(group: Any) -> timedelta:
    for device in ("cpu", "cuda"):
        try:
            timeout: timedelta = group._get_backend(torch.device(device)).options._timeout
            return min(timeout, _DEFAULT_TIMEOUT)
        except (RuntimeError, AttributeError):
            continue
    return _DEFAULT_TIMEOUT


class Ranks:
    def __init__(self, group: Any, timeout: timedelta) -> None:
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self.timeout_ns = int(timeout.total_seconds() * 1e9)
        self._vote = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._work: Any = None
        self._broken = False
        self._pool = _idle.setdefault(group, {}).setdefault(timeout, [])
        members = None if group is dist.group.WORLD else dist.get_process_group_ranks(group)
        with self._answering():
            self._gathers, self._votes = (
                self._pool.pop()
                if self._pool
                else (
                    dist.new_group(
                        members, timeout, "gloo", use_local_synchronization=members is not None
                    )
                    for _ in range(2)
                )
            )

    def give_back(self) -> None:
        """Lets the next run use the groups. Only for a run that all ranks have closed together."""
        if not self._broken and self._work is None:
            self._broken = True
            self._pool.append((self._gathers, self._votes))

    @contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._broken = True
            raise RankTimeoutError(
                f"Rank {self.rank} got no answer from the others, which have died or have not made "
                f"this call ({str(error).splitlines()[0][:300]}). A run that only one process "
                "opens needs group=False."
            ) from error

    def all_gather(self, mine: bytes) -> bytes:
        own = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
        rows = torch.empty(self.world_size, len(mine), dtype=torch.uint8, device="cpu")
        with self._answering():
            dist.all_gather(list(rows), own, self._gathers)
        return rows.numpy().tobytes()

    def vote_start(self, vote: int) -> None:
        self._vote.fill_(vote)
        with self._answering():
            self._work = dist.all_reduce(self._vote, dist.ReduceOp.MAX, self._votes, async_op=True)

    def vote_finish(self) -> int:
        work, self._work = self._work, None
        with self._answering():
            work.wait()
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
