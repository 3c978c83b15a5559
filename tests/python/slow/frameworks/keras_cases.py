"""Keras, on whichever backend the server has."""

import functools
import warnings

import keras
import numpy as np
import pytest
import tensorflow  # noqa: F401  (fit imports it on every backend, and here that is paid for once)

import waypost
from waypost.keras import Callback

from .forks import in_new_process, run_example
from .jobs import BATCHES, EPOCHS, assert_survives_kills, make_loader, options, resume, save

X, Y = np.eye(4, dtype=np.float32), np.ones((4, 1), np.float32)


def bits(*owners):
    variables = [variable for owner in owners for variable in owner.variables]
    return [keras.ops.convert_to_numpy(variable).tobytes() for variable in variables]


def make_model(seed, optimizer="adam", **settings):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    hidden = [layers.Dense(8), layers.Dropout(0.3), layers.Dropout(0.3, seed=seed)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"], **settings)
    return model


def fit(model, saver, *others, epochs=EPOCHS, **arguments):
    arguments = {"shuffle": False, "initial_epoch": saver.epoch, "verbose": 0} | arguments
    return model.fit(saver.data, epochs=epochs, callbacks=[*others, saver], **arguments)


def job(scratch, folder, seed, kill_after):
    model = make_model(seed, keras.optimizers.Adam(0.05, use_ema=True))
    decay = keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=1e9)
    # Each epoch's logs go into the state, so that the running metrics are compared too.
    state = {"logs": []}
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, x: state["logs"].append({**x}))
    settings = options(kill_after) if folder else {}
    saver = Callback(
        folder or scratch, model, make_loader(), callbacks=[plateau], state=state, **settings
    )
    fit(model, saver, decay, plateau, record, validation_data=(X, Y))
    assert len(state["logs"]) == EPOCHS
    return bits(model, model.optimizer), state["logs"]


def test_fit_survives_kills(folder):
    assert_survives_kills(functools.partial(job, folder / "unbroken"), folder / "run")


def test_fit_trains_on_the_loaders_batches_and_keeps_the_best_epoch(folder):
    def make():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse", steps_per_execution=2)
        return model

    model, loader = make(), make_loader()
    batches = [batch for _ in range(2) for batch in loader]
    model.compile("sgd", "mse")
    for x, y in batches:
        model.train_on_batch(x, y)
    other = make()
    saver = Callback(folder, other, make_loader(), keep_best="val_loss")
    history = fit(other, saver, epochs=2, validation_data=(X, Y)).history
    for got, wanted in zip(other.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)
    assert saver.run.best.metrics["val_loss"] == min(history["val_loss"])


def test_arguments_of_fit_that_would_spoil_a_resume_are_refused(folder):
    model = make_model(0)
    for wrong, advice in [
        ({"shuffle": True}, "Pass shuffle=False"),
        ({"initial_epoch": 1}, "as initial_epoch"),
        ({"steps_per_epoch": 2}, "no steps_per_epoch"),
    ]:
        # TensorFlow wraps an error that comes from the data in one of its own.
        with (
            Callback(folder, model, make_loader()) as saver,
            pytest.raises(Exception, match=advice),
        ):
            fit(model, saver, **wrong)
    with Callback(folder, model, make_loader()) as saver:
        x, y = np.tile(X, (BATCHES, 1)), np.tile(Y, (BATCHES, 1))
        with pytest.raises(waypost.UsageError, match="training on other data"):
            model.fit(x, y, batch_size=4, callbacks=[saver], verbose=0)


def test_a_saved_callback_that_fit_would_reset_afterwards_is_refused(folder):
    model, plateau = make_model(0), keras.callbacks.ReduceLROnPlateau("loss")
    with (
        Callback(folder, model, make_loader(), callbacks=[plateau]) as saver,
        pytest.raises(waypost.UsageError, match="List this one last"),
    ):
        model.fit(saver.data, shuffle=False, callbacks=[saver, plateau], verbose=0)


def test_a_finished_fit_ends_on_the_same_best_weights_again(folder):
    def attempt(seed):
        model = make_model(seed, "sgd")
        best = keras.callbacks.EarlyStopping(
            "loss", min_delta=1e9, patience=9, restore_best_weights=True
        )
        fit(model, Callback(folder, model, make_loader(), callbacks=[best]), best)
        return bits(model)

    assert attempt(0) == attempt(1)


def test_a_fit_that_was_stopped_early_says_that_it_trains_on(folder):
    def attempt():
        model, stop = make_model(0, "sgd"), keras.callbacks.EarlyStopping("loss", min_delta=1e9)
        fit(model, Callback(folder, model, make_loader(), callbacks=[stop]), stop)

    attempt()
    with pytest.warns(waypost.WaypostWarning, match="ended this run in epoch 2"):
        attempt()


def test_a_rollback_within_fit_is_refused(folder):
    model = make_model(0)
    with Callback(folder, model, make_loader(), every_steps=1) as saver:
        back = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: saver.run.restore())
        with pytest.raises(waypost.UsageError, match="resume=STEP"):
            fit(model, saver, back)


def test_with_no_loader_a_resume_says_what_it_repeats(folder):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

    def attempt(model, *others):
        saver = Callback(folder, model)
        restored = bits(model, model.optimizer)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", waypost.WaypostWarning)
            model.fit(X, Y, 1, initial_epoch=saver.epoch, callbacks=[*others, saver], verbose=0)
        return restored, " ".join(str(warning.message) for warning in caught)

    first = make_model(0)
    assert "fit shuffles it differently" in attempt(first, Stop())[1]
    restored, said = attempt(make_model(1))
    assert restored == bits(first, first.optimizer)
    assert "The first 2 batches of epoch 1 are repeated" in said


def nudge(model, optimizer):
    variables = model.trainable_variables[::-1]
    optimizer.apply([keras.ops.ones(variable.shape) for variable in variables], variables)


def test_objects_are_entries_whatever_numbers_their_names_have(folder):
    def make(seed):
        return {
            "optimizer": keras.optimizers.Adagrad(),
            "model": make_model(seed),
            "seeds": keras.random.SeedGenerator(seed),
            "scale": keras.Variable(np.full(2, seed + 0.5), dtype="bfloat16"),
        }

    first = make(1)
    nudge(first["model"], first["optimizer"])
    save(folder, first)
    second = make(2)
    objects = dict(second)
    assert resume(folder, second) == objects
    assert bits(second["model"], second["optimizer"]) == bits(first["model"], first["optimizer"])
    assert second["seeds"].state.numpy().tolist() == [1, 0]
    assert keras.ops.all(second["scale"].value == 1.5)

    third = make(3)
    third["optimizer"].build(third["model"].trainable_variables)
    with pytest.raises(waypost.MismatchError, match="in another order"):
        resume(folder, third)
    with pytest.raises(waypost.MismatchError, match="model is not built yet"):
        resume(folder, make(4) | {"model": keras.layers.Dense(1)})


def test_a_rollback_to_before_the_first_step_resets_the_slots(folder):
    model, optimizer = make_model(0), keras.optimizers.Adagrad()
    with waypost.Run(folder, {"model": model, "optimizer": optimizer}) as run:
        run.save()
        nudge(model, optimizer)
        expected = bits(model, optimizer)
        run.restore()
        nudge(model, optimizer)
    assert bits(model, optimizer) == expected


def test_the_example_runs_and_then_has_nothing_left_to_do(folder):
    in_new_process(run_example, "keras_regression.py", folder)
    finished = waypost.checkpoints(folder)
    assert finished[-1].metrics["val_loss"] < 0.2
    run_example("keras_regression.py", folder)
    assert waypost.checkpoints(folder) == finished
