"""The data of the training jobs, and the kills that each has to survive."""

import numpy as np

import waypost
from waypost.data import DataLoader

from .forks import KILLED, die, in_new_process

EPOCHS = 3
BATCHES = 5
MID_EPOCH, LAST_BATCH = 2, 2 * BATCHES


class Noisy:
    def __len__(self):
        return 4 * BATCHES

    def __getitem__(self, index):
        x = np.sin(np.arange(4) * index) + np.random.normal(size=4) / 10
        return x.astype(np.float32), np.float32([index % 2])


def make_loader():
    return DataLoader(Noisy(), batch_size=4, shuffle=True, seed=0)


def options(kill_after):
    """A run that dies as soon as the given step is committed."""

    def on_commit(checkpoint):
        if checkpoint.step == kill_after:
            die()

    return {"every_steps": 1, "keep_last": 1, "background": False, "on_commit": on_commit}


def assert_survives_kills(job, folder):
    """``job(folder, seed, kill_after)`` gives its final bits, and with no folder saves nothing."""
    expected = in_new_process(job, None, 0, None)
    for seed, step in enumerate([MID_EPOCH, LAST_BATCH]):
        assert in_new_process(job, folder, seed, step) == KILLED
        assert waypost.checkpoints(folder)[-1].step == step
    resumed = in_new_process(job, folder, 2, None)
    assert resumed == expected
    assert waypost.checkpoints(folder)[-1].step == EPOCHS * BATCHES


def loop(folder, state, step, kill_after):
    loader = state["data"] = make_loader()
    run = folder and waypost.Run(folder, state, **options(kill_after))
    for _ in range(loader.epoch, EPOCHS):
        for x, y in loader:
            step(x, y)
            if run:
                run.advance()
    if run:
        run.close()
    del state["data"]


def save(folder, state):
    with waypost.Run(folder, state) as run:
        run.save()


def resume(folder, state):
    waypost.Run(folder, state).close()
    return state
