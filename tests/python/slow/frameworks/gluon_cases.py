"""MXNet's Gluon."""

import functools

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

import waypost

from .forks import KILLED, in_new_process
from .jobs import assert_survives_kills, loop, options


def make_net(*middle):
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(6), gluon.nn.BatchNorm(), *middle, gluon.nn.Dense(1))
    return net


def step(net, trainer, x, y, devices=None):
    parts = [gluon.utils.split_and_load(each, devices or [mx.cpu()]) for each in (x, y)]
    with mx.autograd.record():
        losses = [(net(inputs) - targets).square() for inputs, targets in zip(*parts, strict=True)]
    mx.autograd.backward(losses)
    trainer.step(len(x))


def bits(net):
    parameters = net.collect_params().values()
    return [copy.asnumpy().tobytes() for each in parameters for copy in each.list_data()]


def job(optimizer, device_count, folder, seed, kill_after):
    mx.random.seed(seed)
    # With these made first, the names of the two Dense blocks sort the other way round.
    for _ in range(9 if seed and device_count > 1 else 0):
        gluon.nn.Dense(1)
    net, devices = make_net(), [mx.cpu(number) for number in range(device_count)]
    net.initialize(mx.init.Xavier(), devices)
    net.hybridize()
    settings = {"learning_rate": 0.1, "lr_scheduler": mx.lr_scheduler.FactorScheduler(3, 0.5)}
    trainer = gluon.Trainer(net.collect_params(), optimizer, settings)
    steps = functools.partial(step, net, trainer, devices=devices)
    loop(folder, {"trainer": trainer, "net": net}, steps, kill_after)
    return bits(net)


def test_deferred_shapes_survive_kills(folder):
    assert_survives_kills(functools.partial(job, "nadam", 1), folder)


def test_two_devices_survive_kills(folder):
    assert_survives_kills(functools.partial(job, "adam", 2), folder)


def train(folder, until, rate=0.1, each_step=lambda *_: None, **options):
    mx.random.seed(0)
    net = make_net()
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "adagrad", {"learning_rate": rate})
    with waypost.Run(folder, {"net": net, "trainer": trainer}, **options) as run:
        while run.step < until:
            each_step(run.step, net, trainer)
            step(net, trainer, np.eye(4, dtype=np.float32), np.ones((4, 1), np.float32))
            run.advance()
    return net, trainer


def test_what_training_changed_comes_back_and_a_new_rate_counts(folder):
    def change(number, net, trainer):
        if number == 1:
            net[0].collect_params().setattr("grad_req", "null")
            trainer.set_learning_rate(trainer.learning_rate / 2)

    train(folder / "a", 2, each_step=change)
    assert bits(train(folder / "a", 4)[0]) == bits(train(folder / "b", 4, each_step=change)[0])
    assert train(folder / "a", 5, rate=0.5)[1].learning_rate == 0.25


def noisy_job(folder, optimizer, kill_after=None):
    mx.random.seed(0)
    net = make_net(gluon.nn.Dropout(0.5))
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), optimizer)
    state = {"net": net, "trainer": trainer, "drawn": []}
    with waypost.Run(folder, state, **options(kill_after) if kill_after else {}) as run:
        while run.step < 5:
            x = mx.nd.random.normal(shape=(4, 4))
            state["drawn"].append(float(x.sum().asscalar()))
            step(net, trainer, x, np.ones((4, 1), np.float32))
            run.advance()
    assert len(set(state["drawn"])) == 5
    return bits(net)


def test_dropout_noise_and_the_scripts_own_draws_survive_a_kill(folder):
    for name in "adam", "sgld":
        assert in_new_process(noisy_job, folder / name, name, 2) == KILLED
        resumed = in_new_process(noisy_job, folder / name, name)
        assert resumed == in_new_process(noisy_job, folder / f"{name}-unbroken", name)


def test_draws_before_a_save_of_the_scripts_own_do_not_move_what_follows(folder):
    with waypost.Run(folder, {"w": mx.nd.ones(1)}) as run:
        run.advance()
        mx.nd.random.normal()
        run.save()
        expected = mx.nd.random.normal().asscalar()
        run.restore()
        assert mx.nd.random.normal().asscalar() == expected


def test_another_optimizer_or_shape_is_refused(folder):
    net, _ = train(folder, 1)
    with pytest.raises(waypost.MismatchError, match=r"AdaGrad on 8 parameters .* but SGD on 8"):
        waypost.Run(folder, {"net": net, "trainer": gluon.Trainer(net.collect_params(), "sgd")})
    other = gluon.nn.HybridSequential()
    other.add(gluon.nn.Dense(7), gluon.nn.BatchNorm(), gluon.nn.Dense(1))
    with pytest.raises(waypost.MismatchError, match=r"float32\[6, 4\] .* but float32\[7, 0\]"):
        waypost.Run(folder, {"net": other}, optional="trainer")


def test_load_into_fills_deferred_shapes_from_gluons_own_file(folder):
    first, second = train(folder / "run", 1)[0], make_net()
    first.save_parameters(str(folder / "net.params"))
    second.initialize()
    waypost.load_into(second, folder / "net.params")
    assert bits(second) == bits(first)
