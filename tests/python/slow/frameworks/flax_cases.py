"""Flax's TrainState and NNX objects."""

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from flax.core import FrozenDict, freeze
from flax.training.train_state import TrainState

import waypost

from .jax_cases import bits
from .jobs import assert_survives_kills, loop, resume, save


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.tied = self.layers[0]
        self.scale = jnp.asarray(seed + 1.0)

    def __call__(self, x):
        return self.scale * self.tied(self.dropout(self.layers[1](self.layers[0](x))))


def job(folder, seed, kill_after):
    model, rngs = Net(seed), nnx.Rngs(noise=seed)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, rngs, x, y):
        x = x + jax.random.normal(rngs.noise(), x.shape)
        optimizer.update(model, nnx.grad(lambda model: ((model(x) - y) ** 2).mean())(model))

    state = {"model": model, "optimizer": optimizer, "rngs": rngs}
    loop(folder, state, lambda x, y: step(model, optimizer, rngs, x, y), kill_after)
    return bits([nnx.state(each) for each in (model, optimizer, rngs)])


def test_an_nnx_job_survives_kills(folder):
    assert_survives_kills(job, folder)


def test_a_state_is_rebuilt_while_a_variable_and_an_abstract_module_are_filled(folder):
    def dense(seed):
        return nnx.Linear(2, 2, rngs=nnx.Rngs(seed))

    save(folder, {"ema": nnx.state(Net(1)), "model": dense(2), "count": nnx.Variable(jnp.ones(1))})
    source, abstract, count = Net(0), nnx.eval_shape(lambda: dense(0)), nnx.Variable(jnp.zeros(1))
    state = resume(folder, {"ema": nnx.state(source), "model": abstract, "count": count})
    assert bits(state["ema"]) == bits(nnx.state(Net(1)))
    assert bits(nnx.state(source)) == bits(nnx.state(Net(0)))
    assert bits(nnx.state(abstract)) == bits(nnx.state(dense(2)))
    assert count[...].tolist() == [1]


def test_the_mode_that_training_put_a_module_in_comes_back(folder):
    with waypost.Run(folder / "run", {"model": (model := Net(0))}) as run:
        model.eval()
        run.advance()
    waypost.Run(folder / "run", {"model": (model := Net(1))}).close()
    assert (model.dropout.deterministic, model.layers[1].use_running_average) == (True, True)


def test_load_into_fills_part_of_a_module(folder):
    waypost.save(folder / "a", {"w": jnp.ones((4, 4))})
    model = Net(0)
    waypost.load_into(model, folder / "a", rename={"w": "layers/0/kernel"}, strict=False)
    assert (model.tied.kernel[...] == 1).all()
    assert bits(nnx.state(model.dropout)) == bits(nnx.state(Net(0).dropout))


def test_a_train_state_keeps_its_live_functions(folder):
    def create(seed):
        net = linen.Dense(2)
        params = freeze(net.init(jax.random.key(seed), jnp.ones(3)))
        return TrainState.create(apply_fn=net.apply, params=params, tx=optax.adam(0.1))

    trained = jax.jit(lambda state: state.apply_gradients(grads=state.params))(create(0))
    save(folder, {"train": trained})
    fresh = create(1)
    restored = resume(folder, {"train": fresh})["train"]
    assert bits(restored) == bits(trained)
    assert (restored.tx, type(restored.params), fresh.step) == (fresh.tx, FrozenDict, 0)
    with waypost.open(folder) as reader:
        assert "train/opt_state/0/mu/params/kernel" in reader
