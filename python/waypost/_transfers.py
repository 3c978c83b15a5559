"""What the extension calls on the fast path for devices, as the engine's ``wp_io`` describes it."""

from contextlib import ExitStack

from ._kinds import frameworks_in_use
from ._nodes import Lane, Mover, Shape


def start(
    items: list[tuple[Mover, Shape, Shape, memoryview]], writing: bool, under_way: set[Lane]
) -> None:
    """A mover that has no lane completes its copy here."""
    lanes = {mover: getattr(mover, "lane", None) for mover, *_ in items}
    with ExitStack() as queueing:
        for lane in set(filter(None, lanes.values())):
            under_way.add(lane)
            queueing.enter_context(lane.queueing())
        for mover, *_ in items:
            if not lanes[mover]:
                queueing.callback(mover.settle)
        for mover, first, shape, host in items:
            (mover.fetch if writing else mover.store)(first, shape, host)


def finish(under_way: set[Lane]) -> None:
    for lane in under_way:
        lane.wait()


def fingerprint(mover: Mover) -> bytes | None:
    return getattr(mover, "fingerprint", None)


def pin(address: int, size: int, pinned: bool) -> None:
    for framework in frameworks_in_use():
        framework.pin(address, size, pinned)
