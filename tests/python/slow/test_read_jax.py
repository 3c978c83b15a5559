"""Orbax's folders and Flax's msgpack files: reading them, and going on from them."""

import json
import shutil
import sys

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore
from flax import nnx
from flax.training.train_state import TrainState

import waypost
from command_support import command

SAVED, LAST = 3, 5
TX = optax.adamw(optax.cosine_decay_schedule(0.1, 10))
TREE = {
    "w": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
    "nested": [{"a.b": np.arange(3)}, 1.5],
    "name": "text",
    "none": None,
    "empty": {},
}


def make(value):
    return TrainState.create(apply_fn=None, params={"dense": {"w": jnp.full(3, value)}}, tx=TX)


@jax.jit
def train(state):
    return state.apply_gradients(grads=jax.tree.map(jnp.sin, state.params))


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("job"), make(1.0)
    options = ocp.CheckpointManagerOptions(step_prefix="ck", best_fn=lambda each: each["loss"])
    with (
        ocp.CheckpointManager(folder / "plain") as plain,
        ocp.CheckpointManager(folder / "items", options=options) as items,
    ):
        for step in range(1, LAST + 1):
            state = train(state)
            if step in (SAVED - 1, SAVED):
                plain.save(step, args=ocp.args.StandardSave(state))
            if step == SAVED:
                parts = ocp.args.Composite(
                    state=ocp.args.StandardSave(state),
                    key=ocp.args.JaxRandomKeySave(jax.random.key(7)),
                    notes=ocp.args.JsonSave({"epoch": 2}),
                )
                items.save(step, args=parts, metrics={"loss": 1.0})
                (folder / "state.msgpack").write_bytes(flax.serialization.to_bytes(state))
    return folder, state


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    for name, options in {
        "ocdbt": {},
        "zarr": {"use_ocdbt": False},
        "v3": {"use_zarr3": True},
    }.items():
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder / name, TREE)
    return folder


@pytest.mark.parametrize(
    "source", ["plain", "plain/3", "plain/3/default", "items/ck_3/state", "state.msgpack"]
)
def test_a_run_goes_on_exactly_from_the_saved_step(job, tmp_path, source):
    state = {"state": make(9.0)}
    with waypost.Run(tmp_path, state, start_from=job[0] / source) as run:
        assert run.step == SAVED
        while run.step < LAST:
            state["state"] = train(state["state"])
            run.advance()
    assert_same(state["state"], job[1])


@pytest.mark.parametrize(("name", "step"), [("step-40", 40), ("ckpt_40", 40), ("run_2", 0)])
def test_the_step_comes_from_the_name_also_through_a_link(trees, tmp_path, name, step):
    folder = shutil.copytree(trees / "zarr", tmp_path / name)
    file = tmp_path / f"{name}.msgpack"
    file.write_bytes(flax.serialization.to_bytes({"w": TREE["w"]}))
    (tmp_path / "latest").symlink_to(folder)
    for source in (folder, file, tmp_path / "latest"):
        state = dict(TREE) if source != file else {"w": TREE["w"]}
        with waypost.Run(tmp_path / "runs" / source.name, state, start_from=source) as run:
            assert run.step == step


def test_items_become_entries(job, tmp_path):
    state = {"state": make(9.0), "key": jax.random.key(0), "notes": {"epoch": 0}}
    with waypost.Run(tmp_path, state, start_from=job[0] / "items") as run:
        assert (run.step, state["notes"]) == (SAVED, {"epoch": 2})
        assert state["key"] == jax.random.key(7)


def test_the_newest_finished_step_or_the_given_one_is_read(job, tmp_path):
    root = shutil.copytree(job[0] / "plain", tmp_path / "root")
    shutil.copytree(root / "2", root / "4.orbax-checkpoint-tmp")
    assert [waypost.load(root, step=step)["step"] for step in (None, 2)] == [3, 2]
    with pytest.raises(waypost.NotFoundError, match=r"only \[2, 3\]"):
        waypost.load(root, step=4)
    with pytest.raises(waypost.CorruptError, match="did not finish"):
        waypost.load(root / "4.orbax-checkpoint-tmp")


@pytest.mark.parametrize("layout", ["ocdbt", "zarr", "v3"])
def test_each_layout_gives_the_tree(trees, layout):
    assert_same(waypost.load(trees / layout), TREE)


def test_nnx_objects_are_filled(tmp_path):
    def objects(seed):
        model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)))
        return {"model": model, "optimizer": nnx.Optimizer(model, TX, wrt=nnx.Param)}

    before, state, model = objects(0), objects(1), objects(2)["model"]
    before["optimizer"].update(before["model"], nnx.state(before["model"]))
    saved = {name: nnx.state(each) for name, each in before.items()}
    ocp.PyTreeCheckpointer().save(tmp_path / "8", saved)
    with waypost.Run(tmp_path / "run", state, start_from=tmp_path / "8") as run:
        assert run.step == 8
    assert_same({name: nnx.state(each) for name, each in state.items()}, saved)
    waypost.load_into(model, tmp_path / "8", subtree="model")
    assert_same(nnx.state(model), saved["model"])


def test_msgpack_reads_as_flax_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", 16)
    data = flax.serialization.to_bytes({**TREE, "z": 1j, "scalar": np.float32(2)})
    (tmp_path / "checkpoint_4").write_bytes(data)
    assert_same(waypost.load(tmp_path), flax.serialization.msgpack_restore(data))
    (tmp_path / "checkpoint_4").write_bytes(data[:-3])
    with pytest.raises(waypost.CorruptError, match="truncated"):
        waypost.load(tmp_path)


@pytest.mark.parametrize(("layout", "pattern"), [("zarr", "w/0.0"), ("ocdbt", "d/*")])
def test_lost_data_does_not_read_as_zeros(trees, tmp_path, layout, pattern):
    folder = shutil.copytree(trees / layout, tmp_path / "copy")
    for file in folder.glob(pattern):
        file.unlink()
    with pytest.raises(waypost.CorruptError, match="missing or damaged"):
        waypost.load(folder)


def test_no_name_leads_outside_the_folder(trees, tmp_path):
    shutil.copytree(trees / "zarr", tmp_path / "other")
    folder = shutil.copytree(trees / "zarr", tmp_path / "copy")
    about = json.loads((folder / "_METADATA").read_text())
    about["tree_metadata"]["('w',)"]["key_metadata"][0]["key"] = "../other/w"
    (folder / "_METADATA").write_text(json.dumps(about))
    with pytest.raises(waypost.CorruptError, match="outside its folder"):
        waypost.load(folder)


def test_no_database_leads_outside_the_folder(tmp_path):
    """A valid database, whose data files are named as "../other/...", beside those files."""
    ocp.PyTreeCheckpointer().save(tmp_path / "a", {"w": np.arange(3)})
    (tmp_path / "a/manifest.ocdbt").unlink()
    memory = {"driver": "memory"}
    context = tensorstore.Context()
    store = {"driver": "ocdbt", "base": memory, "btree_node_data_prefix": "../other/"}
    spec = {"driver": "zarr", "kvstore": store, "path": "w"}
    array = tensorstore.open(spec, create=True, dtype="int64", shape=[3], context=context).result()
    array.write(np.arange(3)).result()
    files = tensorstore.KvStore.open(memory, context=context).result()
    for key in files.list().result():
        file = (tmp_path / "a" / key.decode()).resolve()
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(files[key])
    assert list((tmp_path / "other").iterdir())
    with pytest.raises(waypost.CorruptError, match="Invalid key"):
        waypost.load(tmp_path / "a")


@pytest.mark.parametrize(
    ("source", "package"), [("plain", "tensorstore"), ("state.msgpack", "msgpack")]
)
def test_the_advice_names_the_package_and_works(job, tmp_path, monkeypatch, source, package):
    advice = command("show", job[0] / source, status=3).stderr
    assert f"pip install {package}" in advice and "waypost.save" in advice
    waypost.save(tmp_path / "copy", waypost.load(job[0] / source))
    assert "params/dense/w" in command("show", tmp_path / "copy").stdout
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(waypost.UnsupportedError, match=f"pip install {package}"):
        waypost.load(job[0] / source)
