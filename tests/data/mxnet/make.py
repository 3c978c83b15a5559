"""Writes the files in this folder with MXNet itself, which needs an environment of its own:

    pip install mxnet==1.9.1 numpy==1.23.5
    python make.py

`expected.json` holds what MXNet says each file's arrays are.
"""

import json
import pickle
from pathlib import Path

import mxnet as mx
import numpy as np

HERE = Path(__file__).parent
expected = {}


def leaves(value, name=""):
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{name}/{key}" if name else str(key))
    elif isinstance(value, mx.nd.sparse.BaseSparseNDArray):
        parts = ["data", "indptr", "indices"] if value.stype == "csr" else ["data", "indices"]
        yield from leaves({part: getattr(value, part) for part in parts}, name)
    elif isinstance(value, mx.nd.NDArray):
        array = value.asnumpy()
        yield name, [array.dtype.name, list(array.shape), array.tobytes().hex()]


def expect(name, value):
    expected[name] = dict(leaves(value))


def save(name, value):
    mx.nd.save(str(HERE / name), value)
    expect(name, mx.nd.load(str(HERE / name)))


def train(optimizer, dtype="float32", **options):
    net = mx.gluon.nn.HybridSequential(prefix="")
    net.add(mx.gluon.nn.Dense(3, in_units=2), mx.gluon.nn.BatchNorm(in_channels=3))
    net.cast(dtype)
    net.initialize()
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, options)
    for _ in range(3):
        for parameter in net.collect_params().values():
            if parameter.grad_req != "null":
                parameter.grad()[:] = mx.nd.random.normal(shape=parameter.shape).astype(dtype)
                parameter.data()._fresh_grad = True
        trainer.step(1)
    return net, trainer


def save_states(name, trainer):
    trainer.save_states(str(HERE / name))
    expect(name, pickle.loads((HERE / name).read_bytes()))


def main():
    mx.random.seed(0)
    net, adam = train("adam", learning_rate=0.25)
    net.save_parameters(str(HERE / "gluon.params"))
    expect("gluon.params", mx.nd.load(str(HERE / "gluon.params")))
    save_states("adam.states", adam)
    save_states("adagrad.states", train("adagrad")[1])
    save_states("sgd.states", train("sgd")[1])
    save_states("mixed.states", train("sgd", "float16", momentum=0.9, multi_precision=True)[1])

    # Older Pythons had an older default protocol.
    states = pickle.loads((HERE / "adam.states").read_bytes())
    for protocol in (0, 2):
        (HERE / f"protocol{protocol}.states").write_bytes(pickle.dumps(states, protocol))
        expect(f"protocol{protocol}.states", states)

    values = np.arange(6).reshape(2, 3)
    dtypes = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64"]
    save("dtypes.params", {f"arg:{dtype}": mx.nd.array(values, dtype=dtype) for dtype in dtypes})
    save("unnamed.params", [mx.nd.array(values), mx.nd.array([7])])
    dense = mx.nd.array([[0, 1, 0], [0, 0, 0], [2, 0, 3]])
    sparse = {"csr": dense.tostype("csr"), "rows": dense.tostype("row_sparse"), "dense": dense}
    save("sparse.params", sparse)

    mx.npx.set_np()
    arrays = {"scalar": mx.np.array(2.5), "empty": mx.np.zeros((0, 3)), "b": mx.np.ones(2) > 0}
    mx.npx.save(str(HERE / "numpy_shapes.params"), arrays)
    expect("numpy_shapes.params", mx.npx.load(str(HERE / "numpy_shapes.params")))

    lines = [f" {json.dumps(name)}: {json.dumps(arrays)}" for name, arrays in expected.items()]
    (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
