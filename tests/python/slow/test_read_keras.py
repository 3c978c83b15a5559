"""Files that Keras writes, against the model that wrote them."""

import numpy as np
import pytest

from foreign_files import describe, read_all

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    import keras

    layers = [
        keras.layers.Dense(40, name="first"),
        keras.layers.Dense(30, name="second", dtype="bfloat16"),
    ]
    return keras.Sequential([keras.Input((50,)), *layers])


def weights(model):
    from keras.ops import convert_to_numpy

    return {
        f"layers/{group}/vars/{number}": convert_to_numpy(variable)
        for group, layer in zip(("dense", "dense_1"), model.layers, strict=True)
        for number, variable in enumerate(layer.weights)
    }


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras"])
def test_weights_and_archives(model, tmp_path, name):
    save = model.save if name.endswith(".keras") else model.save_weights
    save(tmp_path / name)
    found = read_all(tmp_path / name)
    assert found == read_all(tmp_path) == describe(weights(model))
    assert found["layers/dense_1/vars/0"][0] == "bfloat16"


def test_an_unzipped_archive(model, tmp_path):
    model.save(tmp_path / "model", zipped=False)
    assert read_all(tmp_path / "model") == describe(weights(model))


def test_sharded_weights(model, tmp_path):
    model.save_weights(tmp_path / "model.weights.json", max_shard_size=8100 / 2**30)
    assert len(list(tmp_path.glob("*.h5"))) > 1
    expected = describe(weights(model))
    assert read_all(tmp_path / "model.weights.json") == read_all(tmp_path) == expected


def test_the_layout_of_keras_2(model, tmp_path):
    model.save(tmp_path / "model.h5")
    found = read_all(tmp_path / "model.h5")
    kernel = next(name for name in found if name.endswith("first/kernel"))
    assert found[kernel][2] == np.asarray(weights(model)["layers/dense/vars/0"]).tobytes()
    assert sorted(found.values()) == sorted(describe(weights(model)).values())
