"""JAX's arrays and pytrees."""

import dataclasses
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import waypost

from .forks import run_example
from .jobs import assert_survives_kills, loop, resume, save


def bits(tree):
    def leaf(array):
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(array) if is_key else array)
        return isinstance(array, jax.Array), repr(jax.typeof(array)), data.tobytes()

    pairs = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path), leaf(array)) for path, array in pairs]


def spread(*spec, shape=(2, 2)):
    return NamedSharding(Mesh(np.reshape(jax.devices(), shape), ("a", "b")), PartitionSpec(*spec))


def job(folder, seed, kill_after):
    optimizer = optax.adamw(optax.linear_schedule(0.1, 0.01, 15))

    def step(state, x, y):
        key, dropout = jax.random.split(state["key"])
        x = x * jax.random.bernoulli(dropout, 0.8, x.shape)
        grads = jax.grad(lambda p: ((x @ p["w"] - y) ** 2).mean())(state["params"])
        updates, moments = optimizer.update(grads, state["moments"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "moments": moments, "key": key}

    step = jax.jit(step, donate_argnums=0)
    params = {"w": jax.device_put(np.full((4, 2), seed, np.float32), spread("a"))}
    state = {"params": params, "moments": optimizer.init(params), "key": jax.random.key(seed)}
    names = list(state)
    loop(folder, state, lambda *b: state.update(step({n: state[n] for n in names}, *b)), kill_after)
    return bits(state)


def test_a_sharded_job_that_donates_its_state_survives_kills(folder):
    assert_survives_kills(job, folder)


def unusual(number):
    with jax.enable_x64(True):
        wide = [jnp.asarray(np.array([number + 2**-40])), jnp.asarray(np.array(number + 2**40))]
    dtypes = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4, jnp.bool_, jnp.complex64]
    return {
        "dtypes": [jnp.asarray(np.full((2, 3), number, dtype)) for dtype in dtypes],
        "wide": wide,
        "weak": (jnp.asarray(number + 0.5), jnp.full(3, number)),
        "empty": jnp.zeros((0, 2)),
        "keys": [
            jax.random.PRNGKey(number),
            jax.random.split(jax.random.key(number)),
            jax.random.key(number, impl="rbg"),
        ],
    }


def test_dtypes_weak_types_and_keys_come_back_with_a_template_and_without(folder):
    save(folder, unusual(1))
    assert bits(resume(folder, unusual(0))) == bits(unusual(1))
    assert bits(waypost.load(folder)) == bits(unusual(1))


def test_the_gradient_of_an_integer_comes_back(folder):
    gradient = jax.grad(lambda _: 1.0, allow_int=True)(jnp.arange(3))
    save(folder, {"w": jnp.ones(1), "g": gradient})
    for tree in waypost.load(folder), resume(folder, {"w": jnp.ones(1), "g": gradient}):
        assert (tree["g"].dtype, tree["g"].shape) == (jax.dtypes.float0, (3,))


def test_another_shape_or_key_implementation_is_refused(folder):
    save(folder, {"w": jnp.ones(2), "key": jax.random.key(0, impl="unsafe_rbg")})
    with pytest.raises(waypost.MismatchError, match=r"(?s)w is float32\[2\].*typed unsafe_rbg key"):
        resume(folder, {"w": jnp.ones(3), "key": jax.random.key(0, impl="rbg")})


def test_arrays_take_the_live_sharding_or_a_templates(folder):
    values = np.arange(1 << 20, dtype=np.float32).reshape(-1, 1024)
    keys = jax.random.split(jax.random.key(1), 4)
    state = {"w": jax.device_put(values, spread("a", "b")), "keys": keys, "free": jnp.ones(2)}
    with waypost.Run(folder, state, max_staging=1 << 20) as run:
        run.save()
    sharding = spread(None, "b", shape=(1, 4))
    for make in jax.device_put, lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s):
        live = {"w": make(values * 0, sharding), "keys": make(keys[::-1], spread("a"))}
        live = resume(folder, live | {"free": jnp.zeros(2)})
        assert (live["w"].sharding, live["keys"].sharding) == (sharding, spread("a"))
        assert np.array_equal(live["w"], values)
        assert np.array_equal(jax.random.key_data(live["keys"]), jax.random.key_data(keys))
        assert not live["free"].committed


def test_a_template_can_be_filled_but_not_saved(folder):
    def template():
        return jax.eval_shape(lambda: {"w": jnp.ones(2), "key": jax.random.key(0)})

    with pytest.raises(waypost.UsageError, match="is a ShapeDtypeStruct and has no data"):
        save(folder, template())
    assert waypost.checkpoints(folder) == []
    save(folder, {"old": jnp.arange(2.0), "key": jax.random.key(3)})
    target = template()
    waypost.load_into(target, folder, rename={"old": "w"})
    assert bits(target) == bits({"w": jnp.arange(2.0), "key": jax.random.key(3)})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: object
    activation: object
    name: str = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, *items):
        self.items = items

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


def test_registered_nodes_keep_their_static_fields_and_functions(folder):
    save(folder, {"tree": Box(Layer(jnp.ones(2), jnp.sin, "old"), None, 3)})
    live = Box(Layer(jnp.zeros(2), jnp.cos, "new"), None, 0)
    layer, *rest = resume(folder, {"tree": live})["tree"].items
    assert (layer.weight.tolist(), layer.activation, layer.name) == ([1, 1], jnp.cos, "new")
    assert rest == [None, 3]
    with pytest.raises(waypost.MismatchError, match="tree/2 is only in the checkpoint"):
        resume(folder, {"tree": Box(*live.items[:2])})


def test_entries_that_start_as_one_tree_come_back_apart(folder):
    save(folder, {"params": {"w": jnp.ones(2)}, "ema": {"w": jnp.full(2, 2.0, "float32")}})
    for start in {"w": jnp.zeros(2)}, {"w": np.zeros(2, np.float32)}:
        state = resume(folder, {"params": start, "ema": start})
        assert [tree["w"].tolist() for tree in (start, *state.values())] == [[0, 0], [1, 1], [2, 2]]


def test_a_ref_is_filled_in_place(folder):
    save(folder, {"ref": jax.new_ref(jnp.ones(2))})
    ref = jax.new_ref(jnp.zeros(2))
    resume(folder, {"ref": ref})
    assert ref[...].tolist() == [1, 1]


def test_a_donated_array_is_refused_and_can_be_rolled_back(folder):
    state = {"params": {"w": jnp.ones(8)}}
    with waypost.Run(folder, state) as run:
        run.save()
        jax.jit(lambda w: w + 1, donate_argnums=0)(state["params"]["w"])
        with pytest.raises(waypost.UsageError, match="params/w cannot be saved: its buffer was"):
            run.save()
        run.restore()
    assert state["params"]["w"].tolist() == [1] * 8


def test_donating_or_deleting_during_an_overlapped_save_harms_nothing(folder):
    step = jax.jit(lambda w: w + 1, donate_argnums=0)
    state = {"w": jnp.zeros(1 << 22), "split": jax.device_put(np.zeros(64, "f"), spread("a"))}
    with waypost.Run(folder, state, every_steps=1, overlap=True) as run:
        for _ in range(4):
            old = dict(state)
            state.update({name: step(array) for name, array in old.items()})
            for array in old.values():
                array.delete()
            run.advance()
    for checkpoint in waypost.checkpoints(folder):
        assert all((array == checkpoint.step).all() for array in waypost.load(checkpoint).values())
    assert len(waypost.checkpoints(folder)) == 4
    last = state["w"]
    step(last)
    assert last.is_deleted()


def test_saving_makes_no_copy_of_an_array_on_the_cpu(folder):
    values = np.ones(1 << 22, np.float32)
    tree = [jax.device_put(values, sharding) for sharding in (None, spread(), spread("a"))]
    waypost.save(folder / "imports", [jnp.ones(1)])
    tracemalloc.start()
    waypost.save(folder / "a", tree)
    assert tracemalloc.get_traced_memory()[1] < values.nbytes / 8


def test_the_example_runs(folder):
    run_example("jax_regression.py", folder)
    assert waypost.checkpoints(folder)[-1].metrics["loss"] < 0.1
