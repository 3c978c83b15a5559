"""TensorFlow's graph mode."""

import numpy as np
import pytest
import tensorflow as tf

import waypost

from .jobs import assert_survives_kills, loop, resume, save

v1 = tf.compat.v1


def job(folder, seed, kill_after):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        v1.set_random_seed(seed)
        x, y = v1.placeholder(tf.float32, (None, 4)), v1.placeholder(tf.float32, (None, 1))
        step, zeros = v1.train.get_or_create_global_step(), tf.zeros(1)
        w = v1.get_variable("w", (4, 1), use_resource=False)
        b, scale = tf.Variable(zeros), tf.Variable(zeros)
        kept = tf.nn.experimental.stateless_dropout(x, 0.3, tf.stack([step, 0]))
        loss = tf.reduce_mean((kept @ w * (1 + scale) + b - y) ** 2)
        train = v1.train.AdamOptimizer(0.1).minimize(loss, step), v1.metrics.mean(loss)[1]
        variables = v1.global_variables() + v1.local_variables()
        session.run(v1.variables_initializer(variables))
        graph.finalize()

        def advance(*batch):
            # One run may count the step before its dropout has read it.
            session.run(train, {x: batch[0], y: batch[1], kept: session.run(kept, {x: batch[0]})})

        loop(folder, {"session": session}, advance, kill_after)
        return [value.tobytes() for value in session.run(variables)]


def test_a_session_survives_kills(folder):
    assert_survives_kills(job, folder)


def test_variables_need_not_be_initialized(folder):
    with tf.Graph().as_default():
        words, number, unset = tf.Variable(["a", "b"]), tf.Variable(2.0), tf.Variable(1.0)
        first, second = v1.Session(), v1.Session()
        first.run([words.initializer, number.initializer])
        save(folder, {"session": first})
        resume(folder, {"session": second})
        assert second.run(words).tolist() == [b"a", b"b"]
        assert not second.run(v1.is_variable_initialized(unset))


def test_state_in_kernels_is_refused_unless_it_is_called_inexact(folder):
    for make, name in [
        (lambda: tf.nn.dropout(tf.ones(3), 0.5), "dropout"),
        (lambda: v1.data.make_one_shot_iterator(tf.data.Dataset.range(3)).get_next(), "Iterator*"),
    ]:
        with tf.Graph().as_default(), v1.Session() as session:
            make()
            session.run(v1.get_variable("w", [2]).initializer)
            with pytest.raises(waypost.UsageError, match=f"session/{name}.* cannot be read"):
                waypost.Run(folder, {"session": session})
            waypost.Run(folder, {"session": session}, inexact=f"session/{name}").close()


def test_load_into_fills_a_session_from_a_saver_and_checks_shapes(folder):
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.get_variable("v2", initializer=tf.range(5.0)).initializer)
        prefix = v1.train.Saver().save(session, str(folder / "model"))
    with tf.Graph().as_default(), v1.Session() as session:
        fitting, other = v1.get_variable("a/b", [5]), v1.get_variable("c", [2])
        session.run(other.initializer)
        before = session.run(other)
        with pytest.raises(waypost.MismatchError):
            waypost.load_into(session, prefix, rename={"v2": "c"}, strict=False)
        report = waypost.load_into(session, prefix, rename={"v2": "a/b"}, strict=False)
        assert (report.loaded, report.missing) == (["a/b"], ["c"])
        assert session.run(fitting).tolist() == [0, 1, 2, 3, 4]
        assert np.array_equal(session.run(other), before)
