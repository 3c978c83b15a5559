"""The throughput that a real training loop loses to one save every 30 seconds."""

import statistics
import threading
import time

from savers import Saver, Waypost, make_savers
from workload import Workload, arguments, spread

PERIOD_SECONDS = 30


def period(work: Workload, saver: Saver | None) -> list[float]:
    """The time of each step in one period. The first includes the save's pause.

    A peer's fsync runs on a thread, as Waypost's does, so training does not wait for it.
    """
    times: list[float] = []
    syncing = threading.Thread(target=None if isinstance(saver, Waypost | None) else saver.finish)
    start = time.perf_counter()
    if saver:
        saver.save()
    syncing.start()
    while (used := sum(times)) < PERIOD_SECONDS:
        work.step()
        times.append(time.perf_counter() - start - used)
    syncing.join()
    if isinstance(saver, Waypost):
        saver.finish()
    if saver:
        saver.discard()
    return times


def main() -> None:
    with arguments(__doc__, rounds=3) as given:
        work = Workload(given.layers)
        work.step()
        savers: list[Saver | None] = [None, *make_savers(work, given.folder, given.only)]
        work.step()
        rates: dict[Saver | None, list[float]] = {saver: [] for saver in savers}
        losses: dict[Saver | None, list[float]] = {saver: [] for saver in savers}
        for turn in range(given.rounds):
            for saver in savers[:: -1 if turn % 2 else 1]:
                times = period(work, saver)
                rates[saver].append(len(times) / sum(times))
                # The period's own second half, long after the save, is free of the machine's drift.
                undisturbed = statistics.mean(times[len(times) // 2 :])
                losses[saver].append(100 * (1 - undisturbed / statistics.mean(times)))
        print("| | Steps a second | Lost against no saves, % | Lost within the period, % |")
        print("|---|---|---|---|")
        for saver in savers:
            lost = 100 * (1 - statistics.mean(rates[saver]) / statistics.mean(rates[None]))
            name = saver.name if saver else "No saves"
            print(f"| {name} | {spread(rates[saver])} | {lost:.1f} | {spread(losses[saver], 1)} |")
            if saver:
                saver.close()


if __name__ == "__main__":
    main()
