"""TensorFlow's variables, modules, generators and tensors."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import waypost
from waypost.keras import Callback

from .fit_cases import LABELS, assert_survives_a_crash
from .forks import KILLED, in_new_process, run_example
from .jobs import assert_survives_kills, loop, make_loader, options, resume, save


class Dense(tf.Module):
    def __init__(self, rng):
        self.w = tf.Variable(rng.normal((4, 4)))
        self.b = tf.Variable(rng.normal((4,)))


class Net(tf.Module):
    def __init__(self, seed):
        self.rng = tf.random.Generator.from_seed(seed)
        self.layers = [Dense(self.rng), Dense(self.rng)]
        self.extra = {"tied": self.layers[0], "calls": tf.Variable(0, trainable=False)}

    @tf.function
    def __call__(self, x):
        self.extra["calls"].assign_add(1)
        for layer in self.layers:
            x = tf.tanh(x @ layer.w + layer.b) + self.rng.normal(x.shape) / 10
        return x


def bits(values):
    return [(value.dtype, tuple(value.shape), np.array(value).tobytes()) for value in values]


def job(folder, seed, kill_after):
    model, optimizer = Net(seed), keras.optimizers.Adam(0.05)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables)

    loop(folder, {"optimizer": optimizer, "model": model}, step, kill_after)
    return bits([*model.variables, model.rng.state, *optimizer.variables])


def test_a_job_whose_optimizer_has_no_slots_yet_survives_kills(folder):
    assert_survives_kills(job, folder)


def test_tensors_are_replaced_and_variables_assigned(folder):
    def make(n):
        dtypes = tf.bfloat16, tf.float64, tf.bool, tf.int64
        return {
            "tensors": [tf.cast(tf.fill([2], n), dtype) for dtype in dtypes],
            "words": tf.Variable([["a" * n, "b"]]),
            "growing": tf.Variable(tf.ones([n + 1]), shape=[None]),
            "rng": tf.random.Generator.from_seed(n, "philox"),
        }

    save(folder, make(3))
    live = make(0)
    objects = dict(live)
    for tree in waypost.load(folder), resume(folder, live) | {"rng": objects["rng"]}:
        assert all(tf.is_tensor(tensor) for tensor in tree["tensors"])
        assert bits(tree["tensors"]) == bits(make(3)["tensors"])
        assert tree["words"].numpy().tolist() == [[b"aaa", b"b"]]
        assert bits([tree["rng"].normal([2])]) == bits([make(3)["rng"].normal([2])])
    assert objects["growing"].numpy().tolist() == [1] * 4
    with pytest.raises(waypost.MismatchError, match="another generator"):
        resume(folder, make(0) | {"rng": tf.random.Generator.from_seed(0, "threefry")})


def test_a_checkpoint_object_may_hold_keras_layers_and_an_optimizer(folder):
    def make():
        layer = keras.layers.Dense(2)
        layer.build((1, 3))
        return tf.train.Checkpoint(net=layer, optimizer=keras.optimizers.SGD(momentum=0.9))

    first, second = make(), make()
    variables = first.net.trainable_variables
    first.optimizer.apply([tf.ones_like(variable) for variable in variables], variables)
    save(folder, {"all": first})
    resume(folder, {"all": second})
    assert bits(second.net.variables) == bits(first.net.variables)
    assert bits(second.optimizer.variables) == bits(first.optimizer.variables)


def test_state_that_cannot_be_read_is_refused_by_name(folder):
    model = Net(0)
    model.batches = iter(tf.data.Dataset.range(3))
    with pytest.raises(waypost.UsageError, match=r"model/batches cannot be saved: tf\.data"):
        save(folder, {"model": model})


def test_a_module_that_makes_its_variables_late_is_explained(folder):
    save(folder, {"model": Net(0)})
    with pytest.raises(waypost.MismatchError, match="model has no variables yet"):
        resume(folder, {"model": tf.Module()})


def test_a_saver_checkpoint_fills_variables_under_other_names(folder):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        old = [v1.get_variable("fc/weights", [4, 4]), v1.get_variable("fc/biases", [4])]
        session.run(v1.global_variables_initializer())
        expected = [value.tolist() for value in session.run(old)]
        prefix = v1.train.Saver().save(session, str(folder / "model"))

    module, layer = Dense(tf.random.Generator.from_seed(0)), keras.layers.Dense(4)
    layer.build((1, 4))
    loose = {"a": tf.Variable(tf.zeros([4, 4])), "b": tf.Variable(tf.zeros([4]))}
    for target, names, variables in [
        (module, ["w", "b"], [module.w, module.b]),
        (layer, ["kernel", "bias"], layer.weights),
        (loose, ["a", "b"], list(loose.values())),
    ]:
        waypost.load_into(target, prefix, rename={"fc/weights": names[0], "fc/biases": names[1]})
        assert [variable.numpy().tolist() for variable in variables] == expected


def test_the_example_runs(folder):
    run_example("tensorflow_regression.py", folder)
    assert waypost.checkpoints(folder)[-1].metrics["loss"] < 0.1


def test_eager_random_ops_go_on_where_they_were(folder):
    tf.random.set_seed(3)
    tf.random.normal([2])
    save(folder, {"w": np.ones(1)})
    expected = bits([tf.random.normal([2])])
    resume(folder, {"w": np.ones(1)})
    assert bits([tf.random.normal([2])]) == expected


def test_a_loop_is_refused_for_the_random_ops_that_it_runs(folder):
    def train(name, draw, **settings):
        with waypost.Run(folder / name, {"w": tf.Variable(0.0)}, **settings) as run:
            for _ in range(2):
                draw()
                run.advance()

    traced = tf.function(lambda: tf.nn.dropout(tf.ones(4), 0.5))
    nested = tf.function(lambda: tf.cond(tf.reduce_sum(tf.ones(1)) > 0, traced, traced))
    for name, draw in enumerate([traced, nested, lambda: tf.random.normal([2], seed=1)]):
        with pytest.raises(waypost.UsageError, match=r"tf\.random\.Generator.*'random_ops'"):
            train(f"{name}", draw)
        assert waypost.checkpoints(folder / f"{name}")[-1].step == 2
        train(f"{name}-allowed", draw, inexact=["random_ops"])
    train("eager", lambda: tf.random.normal([2]))


class OwnStep(keras.Sequential):
    """It has a training step of its own, which builds its metric, and no working test step."""

    def __init__(self, noise):
        super().__init__([keras.Input((4,)), keras.layers.Dense(1)])
        self.noise, self.tracker = noise, keras.metrics.R2Score()

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x + self.noise(tf.shape(x)))
            loss = tf.reduce_mean((predicted - y) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(y, predicted)
        return {"r2": self.tracker.result()}


def fit_noisy(folder, noise, eager=False, **settings):
    keras.utils.set_random_seed(0)
    model = OwnStep(noise)
    model.compile("adam", run_eagerly=eager)
    saver = Callback(folder, model, **settings)
    history = model.fit(make_loader(), callbacks=[saver], verbose=0).history
    return float(history["r2"][0]), bits(model.weights)


def test_fit_refuses_random_ops_in_a_graph_with_advice_that_works(folder):
    with pytest.raises(waypost.UsageError, match=r"Use keras\.random.*model/random_ops"):
        fit_noisy(folder, tf.random.normal, every_steps=1)
    assert waypost.checkpoints(folder) == []
    fit_noisy(folder, tf.random.normal, inexact=["model/random_ops"])


def test_a_training_step_of_ones_own_survives_a_kill(folder):
    for name, job in ("a", [keras.random.normal]), ("b", [tf.random.normal, True]):
        assert in_new_process(fit_noisy, folder / name, *job, **options(2)) == KILLED
        resumed = in_new_process(fit_noisy, folder / name, *job)
        assert resumed == in_new_process(fit_noisy, folder / f"{name}-unbroken", *job)


def test_fit_takes_text(folder):
    def make():
        words = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=2)
        layers = [
            words,
            keras.layers.Embedding(4, 2),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((1,), dtype="string"), *layers])
        model.compile("adam", "mse")
        return [model]

    assert_survives_a_crash(folder, make, tf.constant([["a b"], ["b"]] * 12), LABELS)


def fit_stateful(folder, kill_after=None):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.SimpleRNN(2, stateful=True)])
    model.build((2, 1, 1))
    model.compile("sgd", "mse", run_eagerly=True)
    x, saver = np.arange(8.0).reshape(8, 1, 1), Callback(folder, model, **options(kill_after))
    model.fit(x, np.ones((8, 2)), batch_size=2, shuffle=False, callbacks=[saver], verbose=0)
    return [each.tobytes() for each in model.get_weights()]


def test_the_states_of_a_stateful_rnn_survive_a_kill(folder):
    assert in_new_process(fit_stateful, folder / "a", 2) == KILLED
    assert in_new_process(fit_stateful, folder / "a") == in_new_process(fit_stateful, folder / "b")
