"""The collectives that the C engine needs, over ``torch.distributed``.

They run on gloo connections of their own, so they never interleave with training's collectives,
and never wait on a GPU. Votes have a second set: a rank that saves alone then times out, and does
not meet the other ranks' votes. Neither is registered with torch, whose numbering of groups needs
every process of the job to create the same ones.
"""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._errors import Error, RankTimeoutError, UsageError
from . import _buckets, _internals

T = TypeVar("T")

_DEFAULT_TIMEOUT = timedelta(minutes=10)
_ROLL_CALL_SECONDS = 2.0
_ROLL_CALL_LIMIT_SECONDS = 10.0
_SHOWN_RANKS = 8
_MESSAGE_BYTES = 2048
_POLL_SECONDS = 0.005


def _timeout_of(group: Any) -> timedelta:
    """A job that lets one rank evaluate for an hour has told its group so."""
    return _internals.timeout_of(group) or _DEFAULT_TIMEOUT


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def _ask_for_name(store: Any, rank: int, timeout: timedelta) -> str:
    token = uuid.uuid4().hex
    store.set(f"asks/{rank}", token)
    store.wait([f"answers/{token}"], timeout)
    name: str = store.get(f"answers/{token}").decode()
    store.set(f"{name}/heard/{rank}", "")
    return name


def _tell_name(store: Any, name: str, world_size: int, timeout: timedelta) -> None:
    """A token may be a dead rank's, so this answers until each rank says that it has heard."""
    deadline = time.monotonic() + timeout.total_seconds()
    waiting = list(range(1, world_size))
    while waiting := [rank for rank in waiting if not store.check([f"{name}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError("timed out while opening the run")
        for rank in waiting:
            if store.check([f"asks/{rank}"]):
                store.set(f"answers/{store.get(f'asks/{rank}').decode()}", name)
        time.sleep(_POLL_SECONDS)


class Ranks:
    def __init__(self, group: Any, timeout: timedelta) -> None:
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self.timeout_ns = int(timeout.total_seconds() * 1e9)
        self._vote = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._work: Any = None
        self._gathers: Any = None
        self._votes: Any = None
        self._meet(_internals.store_under("waypost", _internals.store_of(group)), timeout)
        self._gathers = self._connect("gathers", timeout)
        self._votes = self._connect("votes", timeout)

    def _meet(self, store: Any, timeout: timedelta) -> None:
        """Agrees on a new corner of the job's store.

        torchrun's store outlives a restart, with the addresses of the dead ranks in it, and each
        machine's agent counts restarts for itself. So rank 0 makes up a name and hands it out.
        """
        self._store: Any = None
        if self.rank == 0:
            name = uuid.uuid4().hex
            self._store = _internals.store_under(name, store)
            self._ask(lambda: _tell_name(store, name, self.world_size, timeout))
        else:
            self._store = _internals.store_under(
                self._ask(lambda: _ask_for_name(store, self.rank, timeout)), store
            )

    def _connect(self, name: str, timeout: timedelta) -> Any:
        """Every rank has just been heard through the store, so a failure here is the network's."""
        store = _internals.store_under(name, self._store)
        try:
            return dist.ProcessGroupGloo(store, self.rank, self.world_size, timeout)
        except RuntimeError as error:
            cause = _first_line(error)
        self._gathers = None
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        now = (
            f"It is {interface!r} now" if interface else "Without it, gloo goes by the host's name"
        )
        raise RankTimeoutError(
            f"Rank {self.rank} could not connect to the other ranks over gloo ({cause}). On every "
            "machine, set GLOO_SOCKET_IFNAME to the network interface that reaches the others, "
            f"such as eth0; `ip -brief address` lists them. {now}. Waypost uses gloo even if "
            "training uses NCCL."
        )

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
            cause = _first_line(error)
        self._gathers = None
        raise RankTimeoutError(
            f"Rank {self.rank} got no answer from {self._call_roll()}, which may have died or not "
            f"have made this call ({cause}). A run that only one process opens needs group=False."
        )

    def _call_roll(self) -> str:
        """gloo names no rank. So those that saw the failure sign in, and the rest are named."""
        if self._store is None:
            return "rank 0"
        answers: list[list[str]] = []

        def call() -> None:
            with contextlib.suppress(RuntimeError):
                self._store.set(f"present/{self.rank}", "")
                time.sleep(_ROLL_CALL_SECONDS)
                absent = (
                    r for r in range(self.world_size) if not self._store.check([f"present/{r}"])
                )
                answers.append([f"rank {r}" for r in absent])

        # Behind a cut cable, the store would keep this rank waiting for many minutes.
        caller = threading.Thread(target=call, daemon=True)
        caller.start()
        caller.join(_ROLL_CALL_LIMIT_SECONDS)
        if not answers:
            return "the others or from the job's store, which rank 0 or its launcher holds"
        names = answers[0]
        if len(names) > _SHOWN_RANKS:
            names[_SHOWN_RANKS:] = [f"{len(names) - _SHOWN_RANKS} more"]
        return ", ".join(names) or "the others"

    def all_gather(self, mine: bytes) -> bytes:
        own = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
        rows = torch.empty(self.world_size, len(mine), dtype=torch.uint8, device="cpu")
        self._ask(lambda: self._gathers.allgather([list(rows)], [own]).wait())
        return rows.numpy().tobytes()

    def share(self, refusal: Error | None) -> Error | None:
        """A rank that raised alone would leave the others waiting for it."""
        if self.all_gather(bytes([refusal is not None])) == bytes(self.world_size):
            return None
        text = f"On rank {self.rank}: {refusal}".encode(errors="replace") if refusal else b""
        texts = self.all_gather(text[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES + 1, b"\0"))
        return refusal or UsageError(
            texts.lstrip(b"\0").partition(b"\0")[0].decode(errors="replace")
        )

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
