"""Keras's ``fit``, on whichever backend the server has."""

import contextlib
import functools
import logging
import time

import keras
import numpy as np
import pytest

import waypost
from waypost.data import DataLoader
from waypost.keras import Callback

from .forks import in_new_process, run_example
from .jobs import EPOCHS, assert_survives_kills, make_loader, options
from .keras_cases import X, Y, bits, make_model

with contextlib.suppress(ImportError):
    import tensorflow  # noqa: F401  (fit imports it on every backend, and here that is paid for once)

ROWS = np.sin(np.arange(24 * 4)).reshape(24, 4)
LABELS = np.arange(24) % 2


def fit(model, saver, *others, epochs=EPOCHS, **arguments):
    return model.fit(saver.data, epochs=epochs, callbacks=[*others, saver], verbose=0, **arguments)


def fit_rows(model, *callbacks, **arguments):
    arguments = {"batch_size": 6, "epochs": 2, "verbose": 0} | arguments
    return model.fit(ROWS, LABELS, callbacks=list(callbacks), **arguments).history


def plain_model(rate=0.1, **settings):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse", **settings)
    return model


class Crash(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if batch == 2:
            raise KeyboardInterrupt


def loader_job(scratch, folder, seed, kill_after):
    model = make_model(seed, keras.optimizers.Adam(0.05, use_ema=True))
    decay = keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=1e9)
    settings = options(kill_after) if folder else {}
    saver = Callback(folder or scratch, model, make_loader(), callbacks=[plateau], **settings)
    arguments = {"shuffle": False, "initial_epoch": saver.epoch, "validation_data": (X, Y)}
    history = fit(model, saver, decay, plateau, **arguments).history
    assert len(history["loss"]) == EPOCHS
    return bits(model, model.optimizer), history


def test_a_fit_on_a_loader_survives_kills(folder):
    assert_survives_kills(functools.partial(loader_job, folder / "unbroken"), folder / "run")


class Meddler(keras.callbacks.Callback):
    """Does in each hook something that must happen exactly once."""

    def __init__(self):
        super().__init__()
        self.seen, self.rng = [], np.random.default_rng(0)

    def on_train_begin(self, logs=None):
        self.first_rate = float(self.model.optimizer.learning_rate.numpy())
        self.seen = []
        self.model.layers[0].bias.assign(np.ones(8, np.float32))

    def on_epoch_begin(self, epoch, logs=None):
        self.seen.append(self.rng.random() + np.random.random())
        self.model.layers[0].bias.assign(self.model.layers[0].bias * 0.5)

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append(batch)

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = self.first_rate / sum(self.seen)


def arrays_job(scratch, folder, seed, kill_after):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    model = keras.Sequential([layers.Dense(8), layers.Dropout(0.3), layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=["accuracy"])
    model.build((None, 4))
    meddler, state = Meddler(), {"epochs": []}
    count = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: state["epochs"].append(n))
    best = keras.callbacks.EarlyStopping(min_delta=1e9, patience=9, restore_best_weights=True)
    saver = Callback(folder or scratch, model, state=state, **options(kill_after) if folder else {})
    arguments = {"validation_split": 0.2, "class_weight": {0: 1.0, 1: 2.0}, "epochs": EPOCHS}
    history = fit_rows(model, saver, meddler, count, best, batch_size=4, **arguments)
    return bits(model, model.optimizer), history, meddler.seen, state["epochs"], best.wait


def test_a_fit_on_arrays_and_all_its_callbacks_survive_kills(folder):
    assert_survives_kills(functools.partial(arrays_job, folder / "unbroken"), folder / "run")


def test_unshuffled_arrays_train_as_they_do_without_waypost(folder):
    def train(*callbacks_for):
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((4,)), keras.Input((1,))]
        model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.concatenate(inputs)))
        at_once = 1 if keras.backend.backend() == "torch" else 2
        model.compile("sgd", "mse", steps_per_execution=at_once)
        history = model.fit(
            [ROWS, ROWS[:, :1]],
            LABELS,
            4,
            2,
            0,
            [make(folder, model) for make in callbacks_for],
            sample_weight=LABELS + 1.0,
            validation_split=0.2,
            shuffle=False,
        ).history
        return bits(model), history

    assert train(Callback) == train()


def test_shuffled_arrays_give_each_row_once_in_an_order_of_each_epochs_own(folder):
    seen = []

    def loss(y, predicted):
        seen.extend(keras.ops.convert_to_numpy(y).ravel().tolist())
        return predicted

    model = plain_model()
    model.compile("sgd", loss, run_eagerly=True)
    model.train_on_batch(X, Y)
    seen.clear()
    saver = Callback(folder, model)
    model.fit(ROWS, np.arange(24.0), 6, epochs=3, steps_per_epoch=3, callbacks=[saver], verbose=0)
    assert sorted(seen[:24]) == sorted(seen[24:48]) == list(range(24))
    assert seen[:24] != seen[24:48]


def test_epochs_that_are_shorter_than_the_data_resume(folder):
    def train(name, *others):
        model = make_model(0)
        saver = Callback(folder / name, model, every_steps=1)
        epochs = 3 if others else 4
        with contextlib.suppress(KeyboardInterrupt):
            fit_rows(model, *others, saver, steps_per_epoch=3, epochs=epochs)
        return bits(model)

    train("resumed", keras.callbacks.History())
    model = make_model(1)
    with pytest.raises(KeyboardInterrupt):
        saver = Callback(folder / "resumed", model, every_steps=1)
        fit_rows(model, Crash(), saver, steps_per_epoch=3, epochs=4)
    assert train("resumed") == train("unbroken")


def assert_survives_a_crash(folder, make, *data):
    """``make`` gives a model and its callbacks."""

    def train(name, *crash):
        keras.utils.set_random_seed(0)
        model, *others = make()
        saver = Callback(folder / name, model, every_steps=1)
        model.fit(*data, 6, 2, verbose=0, callbacks=[*others, *crash, saver])
        return bits(model, model.optimizer)

    with pytest.raises(KeyboardInterrupt):
        train("resumed", Crash())
    assert train("resumed") == train("unbroken")


def test_a_model_that_only_fit_builds_resumes(folder):
    class Late(keras.Model):
        def build(self, shapes):
            self.dense, self.table = keras.layers.Dense(1), keras.layers.Embedding(2, 1)

        def call(self, x):
            self.last = self.dense(x["rows"])
            return self.last + self.table(x["ids"])

    def make():
        model = Late()
        model.compile("adam", "mse")
        return [model]

    assert_survives_a_crash(folder, make, {"rows": ROWS, "ids": LABELS}, LABELS)


def test_a_callback_may_unfreeze_a_layer_and_compile_anew(folder):
    def make():
        model = make_model(0)
        model.layers[0].trainable = False

        def unfreeze(epoch, logs):
            model.layers[0].trainable = True
            model.compile(keras.optimizers.Adam(0.1), "mse")
            model.optimizer.build(model.trainable_variables)
            model.make_train_function(force=True)

        return model, keras.callbacks.LambdaCallback(on_epoch_begin=unfreeze)

    assert_survives_a_crash(folder, make, ROWS, LABELS)


def test_data_with_no_position_is_refused_unless_it_is_called_inexact(folder):
    class Pairs(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return X * index, Y

    def train(name, data, *others, **settings):
        model = plain_model()
        saver = Callback(folder / name, model, every_steps=1, **settings)
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(data, epochs=2, callbacks=[*others, saver], verbose=0)
        return bits(model)

    with pytest.raises(waypost.UsageError, match=r"batch_size=None.*inexact=\['data'\]"):
        train("a", Pairs())
    assert waypost.checkpoints(folder / "a") == []
    train("a", Pairs(), Crash(), inexact=["data"])
    train("a", Pairs(), inexact=["data"])
    assert waypost.checkpoints(folder / "a")[-1].step == 2 + 8
    train("b", DataLoader(Pairs(), batch_size=None), Crash())
    assert train("b", DataLoader(Pairs(), batch_size=None)) == train("c", DataLoader(Pairs(), None))


def test_mistakes_are_refused_before_training(folder):
    model, plateau = make_model(0), keras.callbacks.ReduceLROnPlateau("loss")
    with pytest.raises(waypost.UsageError, match="training on other data"):
        fit_rows(model, Callback(folder, model, make_loader()))
    with pytest.raises(waypost.UsageError, match="fit needs it too"):
        fit_rows(model, Callback(folder, model, callbacks=[plateau]))
    with Callback(folder, model) as saver, pytest.raises(waypost.UsageError, match="was given"):
        fit_rows(make_model(1), saver)
    assert waypost.checkpoints(folder) == []


def test_a_keras_that_counts_otherwise_is_refused(folder):
    def skipping(model, x, callbacks, **_):
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        callbacks.on_train_batch_begin(1)

    def not_reading(model, x, callbacks, **_):
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        for batch in range(4):
            callbacks.on_train_batch_begin(batch)
            callbacks.on_train_batch_end(batch)

    def ending(model, x, callbacks, **_):
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        callbacks.on_epoch_end(0)

    for future, what in (skipping, "begins batch 1"), (not_reading, "fewer"), (ending, "ends"):
        model = plain_model()
        keras.Model.__base__.fit = future
        model.stop_training = False
        with pytest.raises(waypost.UnsupportedError, match=what):
            fit_rows(model, Callback(folder / what, model))


def test_a_fit_that_stopped_early_stays_stopped_until_it_is_given_more_patience(folder):
    def attempt(seed, patience):
        model = make_model(seed, "sgd")
        stop = keras.callbacks.EarlyStopping("loss", 1e9, patience, restore_best_weights=True)
        history = fit_rows(model, stop, Callback(folder, model), epochs=9)
        return len(history["loss"]), bits(model)

    first = attempt(0, 1)
    assert first[0] == 2
    assert attempt(1, 1) == first
    assert attempt(2, 3)[0] == 4


def test_another_fold_in_the_same_folder_is_refused(folder):
    def train(rows):
        model = plain_model()
        model.fit(ROWS[rows], LABELS[rows], callbacks=[Callback(folder, model)], verbose=0)
        return bits(model)

    assert train(slice(12)) == train(slice(12))
    with pytest.raises(waypost.UsageError, match="with other data"):
        train(slice(12, 24))


def test_a_time_limit_begins_again_and_its_stop_loses_nothing(folder):
    class Limit(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.began = time.time()

        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

    def train(name, *others):
        model = plain_model()
        return fit_rows(model, *others, Callback(folder / name, model)), bits(model)

    train("a", Limit())
    limit, now = Limit(), time.time()
    train("a", limit)
    assert limit.began >= now
    assert train("a") == train("b")


def test_a_new_learning_rate_is_used_and_told(folder):
    def attempt(rate, epochs, *others):
        model = plain_model(rate)
        fit_rows(model, *others, Callback(folder, model), epochs=epochs)
        return model.optimizer.learning_rate.numpy()

    told = []
    logging.getLogger("waypost").addFilter(lambda record: told.append(record.getMessage()))
    attempt(0.1, 1)
    assert attempt(0.02, 2) == np.float32(0.02)
    assert sum("learning_rate from 0.1 to 0.02" in line for line in told) == 1
    attempt(0.02, 3, keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2))
    assert attempt(0.04, 4) == np.float32(0.02)


def test_keep_best_takes_the_direction_that_keras_knows(folder):
    def closeness(y, predicted):
        return -keras.ops.abs(predicted)

    def best_of(name, *others):
        model = plain_model(0.02, metrics=[closeness, "accuracy", "mae"])
        saver = Callback(folder / name, model, keep_best=name, keep_last=1)
        history = fit_rows(model, *others, saver, epochs=3, validation_data=(ROWS, LABELS))
        return saver.run.best.metrics[name], history[name]

    stop = keras.callbacks.EarlyStopping("val_closeness", mode="max", patience=9)
    for choose, (best, values) in [
        (max, best_of("val_closeness", stop)),
        (max, best_of("val_accuracy")),
        (min, best_of("val_mae")),
    ]:
        assert best == choose(values)


def test_a_rollback_within_fit_is_refused(folder):
    model = make_model(0)
    with Callback(folder, model, make_loader(), every_steps=1) as saver:
        back = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: saver.run.restore())
        with pytest.raises(waypost.UsageError, match="resume=STEP"):
            fit(model, saver, back)


def test_the_example_runs_and_then_has_nothing_left_to_do(folder):
    in_new_process(run_example, "keras_regression.py", folder)
    finished = waypost.checkpoints(folder)
    assert finished[-1].metrics["val_loss"] < 0.2
    run_example("keras_regression.py", folder)
    assert waypost.checkpoints(folder) == finished


def test_the_repeated_steps_prove_the_resume(folder):
    class LateCrash(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if crashes and saver.run.step == 7:
                raise KeyboardInterrupt

    for crashes in (True, False):
        model = plain_model()
        saver = Callback(folder, model, every_steps=5)
        with pytest.raises(KeyboardInterrupt) if crashes else contextlib.nullcontext():
            fit_rows(model, LateCrash(), saver, epochs=3)
    assert saver.run.proof.verdict == "exact"
    assert [row["step"] for row in waypost.history(folder) if "loss" in row] == list(range(1, 13))
