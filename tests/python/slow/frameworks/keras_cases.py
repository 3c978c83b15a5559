"""Keras's objects as entries of a state, on whichever backend the server has."""

import keras
import numpy as np
import pytest

import waypost

from .jobs import resume, save

X, Y = np.eye(4, dtype=np.float32), np.ones((4, 1), np.float32)


def bits_of(tensor):
    return keras.ops.convert_to_numpy(tensor).tobytes()


def bits(*owners):
    return [bits_of(variable) for owner in owners for variable in owner.variables]


def make_model(seed, optimizer="adam", **settings):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    hidden = [layers.Dense(8), layers.Dropout(0.3), layers.Dropout(0.3, seed=seed)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])
    model.compile(optimizer, "mse", metrics=["mae"], **settings)
    return model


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


def test_a_rollback_to_before_the_first_step_resets_the_slots(folder):
    model, optimizer = make_model(0), keras.optimizers.Adagrad()
    with waypost.Run(folder, {"model": model, "optimizer": optimizer}) as run:
        run.save()
        nudge(model, optimizer)
        expected = bits(model, optimizer)
        run.restore()
        nudge(model, optimizer)
    assert bits(model, optimizer) == expected


def test_a_model_that_its_first_call_built_is_built_again(folder):
    def make():
        return keras.Sequential([keras.layers.Dense(3), keras.layers.BatchNormalization()])

    first = make()
    first(X, training=True)
    save(folder, {"model": first})
    assert bits(resume(folder, {"model": make()})["model"]) == bits(first)


def test_flags_and_attributes_that_training_changed_come_back(folder):
    class Gate(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self._opened, self.inner = [], keras.layers.Dense(1)

        def call(self, x):
            return self.inner(x) * len(self._opened)

    def make():
        return keras.Sequential([keras.Input((4,)), make_model(0), Gate()])

    def facts(model):
        rates = [layer.rate for layer in model.layers[0].layers[1:3]]
        return [x.trainable for x in model.weights], rates, list(model.layers[1]._opened)

    first = make()
    with waypost.Run(folder, {"model": first}) as run:
        first.layers[0].layers[0].trainable = False
        first.layers[0].layers[2].rate = 0.1
        first.layers[1].inner.bias.trainable = False
        first.layers[1]._opened.append(3)
        run.save()
    assert facts(resume(folder, {"model": make()})["model"]) == facts(first) != facts(make())


def test_draws_with_no_seed_go_on_where_they_were(folder):
    keras.random.normal([1])
    save(folder, {"w": np.ones(1)})
    expected = bits_of(keras.random.normal([3]))
    keras.utils.clear_session()
    resume(folder, {"w": np.ones(1)})
    assert bits_of(keras.random.normal([3])) == expected
