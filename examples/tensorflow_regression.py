"""Fits a curve with a tf.Module and a loop of its own. Kill it at any moment and start it again: it
ends with the same weights, bit for bit.

    python examples/tensorflow_regression.py runs/tensorflow
"""

import sys

import numpy as np
import tensorflow as tf

import waypost
from waypost.data import DataLoader

EPOCHS = 20


class Net(tf.Module):
    def __init__(self) -> None:
        # Unlike tf.nn.dropout, a Generator keeps its state in a variable, which can be saved.
        self.rng = tf.random.Generator.from_seed(0)
        self.inner = tf.Variable(self.rng.normal((1, 64)))
        self.outer = tf.Variable(tf.zeros((64, 1)))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        hidden = tf.tanh(x @ self.inner)
        kept = tf.cast(self.rng.uniform(hidden.shape) < 0.9, tf.float32)
        return (hidden * kept / 0.9) @ self.outer


def main(folder: str) -> None:
    points = np.linspace(-3, 3, 512, dtype=np.float32)[:, None]
    loader = DataLoader([(x, np.sin(x)) for x in points], batch_size=64, shuffle=True, seed=0)
    model, optimizer = Net(), tf.keras.optimizers.Adam(0.02)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    state = dict(model=model, optimizer=optimizer, data=loader)
    with waypost.Run(folder, state, every_steps=40, keep_last=2) as run:
        for _ in loader.epochs(EPOCHS):
            for x, y in loader:
                run.advance(loss=step(x, y))
    print(f"done after {run.step} steps")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "runs/tensorflow")
