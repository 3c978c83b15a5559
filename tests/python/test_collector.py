"""A save or a restore pauses Python's cycle collector, and leaves it as the program had it."""

import gc
import os

import numpy as np
import pytest

import waypost


class Probe:
    def __init__(self, action):
        self.action = action
        self.seen = []

    def state_dict(self):
        self.seen.append(self.action())
        return {"w": np.zeros(2)}

    def load_state_dict(self, state):
        raise AssertionError("nothing is restored here")


def save(folder, probe):
    with waypost.Run(folder, {"probe": probe}) as run:
        run.save()
    return probe.seen


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_off_in_a_save_and_as_it_was_afterwards(tmp_path, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        assert save(tmp_path, Probe(gc.isenabled))[-1] is False
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_the_collector_is_off_in_a_restore(tmp_path):
    probe = Probe(list)
    save(tmp_path, probe)
    probe.load_state_dict = lambda state: seen.append(gc.isenabled())
    seen = []
    waypost.Run(tmp_path, {"probe": probe}).close()
    assert seen == [False]
    assert gc.isenabled()


def test_the_collector_runs_again_after_a_failed_save(tmp_path):
    with pytest.raises(ZeroDivisionError):
        save(tmp_path, Probe(lambda: 1 / 0))
    assert gc.isenabled()


def test_a_worker_that_is_forked_in_a_save_collects(tmp_path):
    def child_collects():
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled())
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert set(save(tmp_path, Probe(child_collects))) == {1}
